/* Layer normalisation. The inputs begin with x and the weight, and number[0] is the width of a row. */
#include <math.h>

#include "operator.h"

static double product_of(const aclIntArray *shape) {
    double product = 1;
    for (uint64_t i = 0; i < shape->count; i++) product *= (double)shape->values[i];
    return product;
}

static double get_or(Tensor tensor, int64_t index, double absent) { return tensor ? get(tensor, index) : absent; }

static const char *forward(const struct plan *plan) {
    Tensor x = plan->in[0];
    int64_t width = (int64_t)plan->number[0];
    for (int64_t first = 0; first < x->count; first += width) {
        double mean = 0, variance = 0;
        for (int64_t k = 0; k < width; k++) mean += get(x, first + k) / (double)width;
        for (int64_t k = 0; k < width; k++) variance += pow(get(x, first + k) - mean, 2) / (double)width;
        double scale = 1 / sqrt(variance + plan->number[1]);
        for (int64_t k = 0; k < width; k++)
            put(plan->out[0], first + k,
                (get(x, first + k) - mean) * scale * get_or(plan->in[1], k, 1) + get_or(plan->in[2], k, 0));
        if (plan->out[1]) put(plan->out[1], first / width, mean);
        if (plan->out[2]) put(plan->out[2], first / width, scale);
    }
    return NULL;
}

static double normalised(const struct plan *plan, int64_t i) {
    int64_t row = i / (int64_t)plan->number[0];
    return (get(plan->in[0], i) - get(plan->in[3], row)) * get(plan->in[4], row);
}

static double weighted_gradient(const struct plan *plan, int64_t i) {
    return get(plan->in[2], i) * get_or(plan->in[1], i % (int64_t)plan->number[0], 1);
}

static const char *backward(const struct plan *plan) {
    int64_t width = (int64_t)plan->number[0], count = plan->in[0]->count;
    for (int64_t first = 0; plan->out[0] && first < count; first += width) {
        double mean = 0, slope = 0, scale = get(plan->in[4], first / width);
        for (int64_t i = first; i < first + width; i++) {
            mean += weighted_gradient(plan, i) / (double)width;
            slope += weighted_gradient(plan, i) * normalised(plan, i) / (double)width;
        }
        for (int64_t i = first; i < first + width; i++)
            put(plan->out[0], i, scale * (weighted_gradient(plan, i) - mean - slope * normalised(plan, i)));
    }
    for (int64_t k = 0; k < width; k++) {
        double of_weight = 0, of_bias = 0;
        for (int64_t i = k; i < count; i += width) {
            of_weight += get(plan->in[2], i) * normalised(plan, i);
            of_bias += get(plan->in[2], i);
        }
        if (plan->out[1]) put(plan->out[1], k, of_weight);
        if (plan->out[2]) put(plan->out[2], k, of_bias);
    }
    return NULL;
}

OPERATOR(LayerNorm,
         (Tensor x, const aclIntArray *shape, Tensor weight, Tensor bias, double epsilon, Tensor out, Tensor mean,
          Tensor scale),
         forward, .in = {x, weight, bias}, .out = {out, mean, scale}, .number = {product_of(shape), epsilon})
OPERATOR(LayerNormBackward,
         (Tensor gradient, Tensor x, const aclIntArray *shape, Tensor mean, Tensor scale, Tensor weight, Tensor bias,
          const aclBoolArray *wanted, Tensor of_x, Tensor of_weight, Tensor of_bias),
         backward, .in = {x, weight, gradient, mean, scale},
         .out = {wanted->values[0] ? of_x : NULL, wanted->values[1] ? of_weight : NULL,
                 wanted->values[2] ? of_bias : NULL},
         .number = {product_of(shape)})
