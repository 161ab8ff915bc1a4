/* What the builder and the unit agree on about a DSA queue entry. */
#pragma once

#include "include/optap_dsa.h"
#include "state.h"

#define DSA_ENTRY_TYPE 15

/* The entry's bitmaps have a bit for each operand. */
enum { RATIO = 1, MINIMUM = 2, MAXIMUM = 4, MEAN = 8, DEVIATION = 16, SEED = 32, COUNT = 64 };

static inline unsigned parameters_of(optapDsaDistribution distribution) {
    if (distribution == OPTAP_DSA_BITMASK) return RATIO;
    return distribution == OPTAP_DSA_UNIFORM ? MINIMUM | MAXIMUM : MEAN | DEVIATION;
}

/* random.c */
struct draw {
    optapDsaDistribution distribution;
    optapDsaDtype dtype;
    uint64_t seed, counter, count;
    uint64_t parameters[2]; /* each holds a value of the dtype in its low bytes */
};

unsigned dtype_bytes(optapDsaDtype dtype);
void generate(const struct draw *draw, void *output); /* uses one step of the counter for each number */
