/* 16-bit floats, which have `fraction` bits after their sign and exponent. */
#pragma once

#include <math.h>
#include <stdint.h>

enum { FLOAT16_FRACTION_BITS = 10, BFLOAT16_FRACTION_BITS = 7 };

static inline double widen(uint16_t bits, int fraction) {
    int top = 0x7fff >> fraction, exponent = (bits & 0x7fff) >> fraction, digits = bits & ((1 << fraction) - 1);
    double size = exponent == top ? (digits ? NAN : INFINITY)
                                  : ldexp(digits + ((exponent > 0) << fraction), (exponent ?: 1) - top / 2 - fraction);
    return bits >> 15 ? -size : size;
}

static inline uint16_t narrow(double value, int fraction) {
    int top = 0x7fff >> fraction, infinity = top << fraction, bits = isnan(value) ? 0x7fff : infinity;
    if (isfinite(value)) {
        int exponent = fabs(value) < ldexp(1, 1 - top / 2) ? 1 : ilogb(value) + top / 2;
        /* The leading digit carries into the exponent. */
        bits = ((exponent - 1) << fraction) + (int)nearbyint(ldexp(fabs(value), fraction + top / 2 - exponent));
        if (bits > infinity) bits = infinity;
    }
    return (uint16_t)(bits | (signbit(value) ? 0x8000 : 0));
}
