/* Squared error and negative log likelihood. number[0] is the reduction. */
#include "operator.h"

enum { NONE, MEAN, SUM };

static const char *squared_error(const struct plan *plan) {
    Tensor x = plan->in[0], target = plan->in[1], out = plan->out[0];
    if (x->count != target->count) return "the input and the target differ in shape";
    double sum = 0;
    for (int64_t i = 0; i < x->count; i++) {
        double error = get(x, i) - get(target, i);
        if (plan->number[0] == NONE) put(out, i, error * error);
        sum += error * error;
    }
    if (plan->number[0] != NONE) put(out, 0, plan->number[0] == MEAN ? sum / (double)x->count : sum);
    return NULL;
}

static const char *squared_error_backward(const struct plan *plan) {
    Tensor out = plan->out[0];
    double scale = plan->number[0] == MEAN ? 2 / (double)out->count : 2;
    for (int64_t i = 0; i < out->count; i++) {
        double error = get_broadcast(plan->in[0], out, i) - get_broadcast(plan->in[1], out, i);
        put(out, i, scale * error * get_broadcast(plan->in[2], out, i));
    }
    return NULL;
}

OPERATOR(MseLoss, (Tensor x, Tensor target, int64_t reduction, Tensor out), squared_error, .in = {x, target},
         .out = {out}, .number = {reduction})
OPERATOR(MseLossBackward, (Tensor gradient, Tensor x, Tensor target, int64_t reduction, Tensor out),
         squared_error_backward, .in = {x, target, gradient}, .out = {out}, .number = {reduction})

/* ---- The inputs are scores, labels and the classes' weights. number[1] is the label to ignore. ---- */

static const char *likelihood(const struct plan *plan) {
    Tensor x = plan->in[0], labels = plan->in[1], out = plan->out[0];
    int64_t classes = lines_along(x, -1).length;
    double sum = 0, weights = 0;
    for (int64_t row = 0; row < labels->count; row++) {
        int64_t label = (int64_t)get(labels, row);
        double loss = 0;
        if (label != plan->number[1]) {
            if (label < 0 || label >= classes) return "a label is out of range";
            weights += get(plan->in[2], label);
            loss = -get(plan->in[2], label) * get(x, row * classes + label);
        }
        if (plan->number[0] == NONE) put(out, row, loss);
        sum += loss;
    }
    if (plan->number[0] != NONE) put(out, 0, plan->number[0] == MEAN ? sum / weights : sum);
    put(plan->out[1], 0, weights);
    return NULL;
}

static const char *likelihood_backward(const struct plan *plan) {
    Tensor labels = plan->in[1], gradient = plan->in[3], out = plan->out[0];
    int64_t classes = lines_along(out, -1).length;
    double scale = plan->number[0] == MEAN ? -1 / get(plan->in[4], 0) : -1;
    for (int64_t i = 0; i < out->count; i++) {
        int64_t row = i / classes, label = i % classes;
        bool counts = label == get(labels, row) && label != plan->number[1];
        put(out, i, counts ? scale * get(plan->in[2], label) * get_broadcast(gradient, labels, row) : 0);
    }
    return NULL;
}

OPERATOR(NLLLoss,
         (Tensor x, Tensor labels, Tensor weights, int64_t reduction, int64_t ignored, Tensor out, Tensor total),
         likelihood, .in = {x, labels, weights}, .out = {out, total}, .number = {reduction, ignored})
OPERATOR(NLLLossBackward,
         (Tensor gradient, Tensor x, Tensor labels, Tensor weights, int64_t reduction, int64_t ignored, Tensor total,
          Tensor out),
         likelihood_backward, .in = {x, labels, weights, gradient, total}, .out = {out}, .number = {reduction, ignored})
