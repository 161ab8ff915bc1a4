/* Ranges and random numbers. Those repeat with their seed, but are not the ones that a device would draw. */
#include <math.h>

#include "operator.h"

static const char *count_up(const struct plan *plan) {
    for (int64_t i = 0; i < plan->out[0]->count; i++)
        put(plan->out[0], i, plan->number[0] + (double)i * plan->number[1]);
    return NULL;
}

OPERATOR(Arange, (Scalar start, Scalar end, Scalar step, Tensor out), count_up, .out = {out},
         .number = {start->value, step->value})

/* Short enough for a double. */
static double key_of(uint64_t seed, uint64_t offset) {
    return (double)(optap_hash_step(optap_hash_step(0, seed), offset) >> 11);
}

/* From 0 to just below 1. number[2] is the key. */
static double fraction(const struct plan *plan, int64_t i) {
    return ldexp((double)(optap_hash_step(optap_hash_step(0, (uint64_t)i), (uint64_t)plan->number[2]) >> 40), -24);
}

static const char *draw_uniform(const struct plan *plan) {
    for (int64_t i = 0; i < plan->out[0]->count; i++)
        put(plan->out[0], i, plan->number[0] + fraction(plan, i) * (plan->number[1] - plan->number[0]));
    return NULL;
}

static const char *draw_whole(const struct plan *plan) {
    for (int64_t i = 0; i < plan->out[0]->count; i++)
        put(plan->out[0], i, plan->number[0] + floor(fraction(plan, i) * (plan->number[1] - plan->number[0])));
    return NULL;
}

static const char *draw_normal(const struct plan *plan) {
    for (int64_t i = 0; i < plan->out[0]->count; i++) {
        double standard = sqrt(-2 * log1p(-fraction(plan, 2 * i))) * cos(2 * M_PI * fraction(plan, 2 * i + 1));
        put(plan->out[0], i, plan->number[0] + standard * plan->number[1]);
    }
    return NULL;
}

#define DRAW(Name, type, compute)                                                                        \
    OPERATOR(Name, (Tensor out, type first, type second, uint64_t seed, uint64_t offset), compute, .out = {out}, \
             .number = {first, second, key_of(seed, offset)})

DRAW(InplaceUniform, double, draw_uniform)
DRAW(InplaceRandom, int64_t, draw_whole)
DRAW(InplaceNormal, float, draw_normal)
