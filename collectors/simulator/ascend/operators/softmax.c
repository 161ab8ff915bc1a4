/* Softmax and its logarithm. number[0] is the axis, and number[1] says which of the two. */
#include <math.h>

#include "operator.h"

#define EACH_IN_LINE(i) for (int64_t k = 0, i; k < lines.length && (i = in_line(lines, line, k), true); k++)

static const char *forward(const struct plan *plan) {
    Tensor x = plan->in[0];
    struct lines lines = lines_along(x, (int64_t)plan->number[0]);
    for (int64_t line = 0; line < lines.count; line++) {
        double highest = -INFINITY, sum = 0;
        EACH_IN_LINE(i) highest = fmax(highest, get(x, i));
        EACH_IN_LINE(i) sum += exp(get(x, i) - highest);
        EACH_IN_LINE(i) {
            double shifted = get(x, i) - highest;
            put(plan->out[0], i, plan->number[1] ? shifted - log(sum) : exp(shifted) / sum);
        }
    }
    return NULL;
}

static const char *backward(const struct plan *plan) {
    Tensor gradient = plan->in[0], y = plan->in[1];
    bool is_log = plan->number[1];
    struct lines lines = lines_along(y, (int64_t)plan->number[0]);
    for (int64_t line = 0; line < lines.count; line++) {
        double sum = 0;
        EACH_IN_LINE(i) sum += get(gradient, i) * (is_log ? 1 : get(y, i));
        EACH_IN_LINE(i)
        put(plan->out[0], i, is_log ? get(gradient, i) - exp(get(y, i)) * sum : get(y, i) * (get(gradient, i) - sum));
    }
    return NULL;
}

#define SOFTMAX(Name, is_log)                                                                                       \
    OPERATOR(Name, (Tensor x, int64_t axis, Tensor out), forward, .in = {x}, .out = {out}, .number = {axis, is_log}) \
    OPERATOR(Name##Backward, (Tensor gradient, Tensor y, int64_t axis, Tensor out), backward, .in = {gradient, y},  \
             .out = {out}, .number = {axis, is_log})

SOFTMAX(Softmax, false)
SOFTMAX(LogSoftmax, true)
