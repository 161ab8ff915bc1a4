/* Sums, means and the place of a maximum. */
#include "operator.h"

/* No axes means all of them. */
static bool is_reduced(const struct plan *plan, int axis) {
    if (!plan->axes || !plan->axes->count) return true;
    for (uint64_t i = 0; i < plan->axes->count; i++)
        if (plan->axes->values[i] == axis || plan->axes->values[i] == axis - plan->in[0]->axes) return true;
    return false;
}

/* A view with only the reduced axes, or only the others. */
static aclTensor part_of(const struct plan *plan, bool reduced) {
    aclTensor part = *plan->in[0];
    part.contiguous = false;
    part.count = 1;
    for (int axis = 0; axis < part.axes; axis++) {
        if (is_reduced(plan, axis) != reduced) part.shape[axis] = 1;
        part.count *= part.shape[axis];
    }
    return part;
}

/* number[0] says whether to divide by the count. */
static const char *add_up(const struct plan *plan) {
    aclTensor kept = part_of(plan, false), terms = part_of(plan, true);
    if (kept.count != plan->out[0]->count) return "the output's shape does not fit";
    for (int64_t i = 0; i < kept.count; i++) {
        double sum = 0;
        if (terms.count) terms.data = address_of(&kept, i);
        for (int64_t k = 0; k < terms.count; k++) sum += get(&terms, k);
        put(plan->out[0], i, plan->number[0] ? sum / (double)terms.count : sum);
    }
    return NULL;
}

#define SUM(Name, is_mean)                                                                                          \
    OPERATOR(Name, (Tensor a, const aclIntArray *axes, bool keep, int dtype, Tensor out), add_up, .in = {a},    \
             .out = {out}, .number = {is_mean}, .axes = axes)

SUM(ReduceSum, false)
SUM(Mean, true)

static const char *find_maximum(const struct plan *plan) {
    Tensor x = plan->in[0];
    struct lines lines = lines_along(x, (int64_t)plan->number[0]);
    for (int64_t line = 0; line < lines.count; line++) {
        int64_t best = 0;
        for (int64_t k = 1; k < lines.length; k++)
            if (get(x, in_line(lines, line, k)) > get(x, in_line(lines, line, best))) best = k;
        put(plan->out[0], line, (double)best);
    }
    return NULL;
}

OPERATOR(ArgMax, (Tensor a, int64_t axis, bool keep, Tensor out), find_maximum, .in = {a}, .out = {out},
         .number = {axis})
