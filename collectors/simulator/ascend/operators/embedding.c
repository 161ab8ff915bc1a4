/* Looking rows up in a table. */
#include "operator.h"

static bool all_within(Tensor indices, Tensor table) {
    for (int64_t i = 0; i < indices->count; i++)
        if (get(indices, i) < 0 || get(indices, i) >= (double)table->shape[0]) return false;
    return true;
}

static const char *forward(const struct plan *plan) {
    Tensor table = plan->in[0], indices = plan->in[1], out = plan->out[0];
    if (!all_within(indices, table)) return "an index is out of range";
    int64_t width = lines_along(table, -1).length;
    for (int64_t i = 0; i < out->count; i++)
        put(out, i, get(table, (int64_t)get(indices, i / width) * width + i % width));
    return NULL;
}

/* number[0] is the padding's row, which learns nothing. */
static const char *backward(const struct plan *plan) {
    Tensor gradient = plan->in[0], indices = plan->in[1], table = plan->out[0];
    if (plan->number[1]) return "scaling by frequency is not simulated";
    if (!all_within(indices, table)) return "an index is out of range";
    int64_t width = lines_along(table, -1).length;
    for (int64_t i = 0; i < table->count; i++) put(table, i, 0);
    for (int64_t i = 0; i < gradient->count; i++) {
        int64_t row = (int64_t)get(indices, i / width), place = row * width + i % width;
        if (row != plan->number[0]) put(table, place, get(table, place) + get(gradient, i));
    }
    return NULL;
}

OPERATOR(Embedding, (Tensor table, Tensor indices, Tensor out), forward, .in = {table, indices}, .out = {out})
OPERATOR(EmbeddingDenseBackward,
         (Tensor gradient, Tensor indices, int64_t rows, int64_t padding, bool scaled, Tensor out),
         backward, .in = {gradient, indices}, .out = {out}, .number = {padding, scaled})
