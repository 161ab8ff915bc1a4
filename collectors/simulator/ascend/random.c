/* Random numbers by Philox4x32-10. How a device maps its counter to numbers is not public, so these have the
 * right distribution and repeat with their seed, but are not a device's. */
#include <math.h>
#include <string.h>

#include "dsa.h"
#include "short_floats.h"

#define TRUNCATION 2 /* in deviations */

typedef struct {
    uint64_t first, second;
} bits128;

static bits128 philox(uint64_t seed, uint64_t counter, uint32_t attempt) {
    uint32_t a = (uint32_t)counter, b = (uint32_t)(counter >> 32), c = attempt, d = 0;
    uint32_t key_low = (uint32_t)seed, key_high = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++, key_low += 0x9e3779b9, key_high += 0xbb67ae85) {
        uint64_t left = (uint64_t)a * 0xd2511f53, right = (uint64_t)c * 0xcd9e8d57;
        a = (uint32_t)(right >> 32) ^ b ^ key_low, b = (uint32_t)right;
        c = (uint32_t)(left >> 32) ^ d ^ key_high, d = (uint32_t)left;
    }
    return (bits128){(uint64_t)b << 32 | a, (uint64_t)d << 32 | c};
}

static double fraction(uint64_t bits) { return (double)(bits >> 11) * 0x1p-53; }

/* ---- The dtypes ---- */

unsigned dtype_bytes(optapDsaDtype dtype) {
    if (dtype == OPTAP_DSA_BFLOAT16 || dtype == OPTAP_DSA_FLOAT16) return 2;
    return dtype == OPTAP_DSA_INT64 || dtype == OPTAP_DSA_UINT64 ? 8 : 4;
}

typedef union {
    uint32_t bits;
    float value;
} single;

static double decode(optapDsaDtype dtype, uint64_t bits) {
    switch (dtype) {
    case OPTAP_DSA_INT32: return (int32_t)bits;
    case OPTAP_DSA_INT64: return (double)(int64_t)bits;
    case OPTAP_DSA_UINT32: return (uint32_t)bits;
    case OPTAP_DSA_UINT64: return (double)bits;
    case OPTAP_DSA_BFLOAT16: return (single){(uint32_t)bits << 16}.value;
    case OPTAP_DSA_FLOAT16: return widen((uint16_t)bits, FLOAT16_FRACTION_BITS);
    default: return (single){(uint32_t)bits}.value;
    }
}

static uint64_t encode(optapDsaDtype dtype, double value) {
    uint32_t bits = (single){.value = (float)value}.bits;
    switch (dtype) {
    case OPTAP_DSA_FLOAT32: return bits;
    case OPTAP_DSA_BFLOAT16: return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    case OPTAP_DSA_FLOAT16: return narrow(value, FLOAT16_FRACTION_BITS);
    default: return (uint64_t)llrint(value);
    }
}

/* ---- The distributions ---- */

static uint64_t uniform_integer(const struct draw *draw, uint64_t bits) {
    uint64_t span = draw->parameters[1] - draw->parameters[0];
    if (dtype_bytes(draw->dtype) == 4) span = (uint32_t)span;
    return draw->parameters[0] + (uint64_t)((__uint128_t)bits * span >> 64);
}

static double standard_normal(const struct draw *draw, uint64_t counter) {
    for (uint32_t attempt = 0;; attempt++) {
        bits128 bits = philox(draw->seed, counter, attempt);
        double value = sqrt(-2 * log1p(-fraction(bits.first))) * cos(2 * M_PI * fraction(bits.second));
        if (draw->distribution == OPTAP_DSA_NORMAL || fabs(value) <= TRUNCATION) return value;
    }
}

static uint64_t number_at(const struct draw *draw, uint64_t counter, double input1, double input2) {
    if (draw->distribution != OPTAP_DSA_UNIFORM)
        return encode(draw->dtype, input1 + input2 * standard_normal(draw, counter));
    uint64_t bits = philox(draw->seed, counter, 0).first;
    if (draw->dtype <= OPTAP_DSA_UINT64) return uniform_integer(draw, bits);
    uint64_t number = encode(draw->dtype, input1 + (input2 - input1) * fraction(bits));
    return decode(draw->dtype, number) < input2 ? number : draw->parameters[0]; /* rounding may reach the maximum */
}

void generate(const struct draw *draw, void *output) {
    unsigned char *bytes = output;
    double input1 = decode(draw->dtype, draw->parameters[0]), input2 = decode(draw->dtype, draw->parameters[1]);
    unsigned width = dtype_bytes(draw->dtype);
    for (uint64_t i = 0; i < draw->count; i++) {
        if (draw->distribution == OPTAP_DSA_BITMASK) {
            bool kept = fraction(philox(draw->seed, draw->counter + i, 0).first) >= input1;
            bytes[i / 8] = (unsigned char)((i % 8 ? bytes[i / 8] : 0) | kept << i % 8);
        } else {
            uint64_t number = number_at(draw, draw->counter + i, input1, input2);
            memcpy(bytes + i * width, &number, width);
        }
    }
}
