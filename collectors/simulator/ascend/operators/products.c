/* Products of matrices, and of batches of them. */
#include "operator.h"

/* A vector is taken as a matrix, with a new axis of length one at `place`. */
static aclTensor with_axis(aclTensor tensor, int place) {
    for (int axis = tensor.axes++; axis > place; axis--) {
        tensor.shape[axis] = tensor.shape[axis - 1];
        tensor.strides[axis] = tensor.strides[axis - 1];
    }
    tensor.shape[place] = 1;
    return tensor;
}

/* The first element of each line along `axis`, and the bytes from one element of a line to the next. */
static int64_t keep_first(aclTensor *tensor, int axis) {
    tensor->shape[axis] = 1;
    tensor->contiguous = false;
    return tensor->strides[axis] * element_bytes(tensor->dtype);
}

static int64_t depth_of(Tensor left) { return left->axes ? left->shape[left->axes - 1] : 0; }

/* number[0] * in[0] @ in[1] + number[1] * in[2] */
static const char *multiply(const struct plan *plan) {
    aclTensor left = *plan->in[0], right = *plan->in[1], out = *plan->out[0];
    if (!left.axes || !right.axes) return "a factor has no axes";
    if (right.axes == 1) right = with_axis(right, 1), out = with_axis(out, out.axes);
    if (left.axes == 1) left = with_axis(left, 0), out = with_axis(out, out.axes - 1);
    int64_t depth = depth_of(&left);
    if (right.shape[right.axes - 2] != depth) return "the factors' shapes do not fit";
    int64_t left_step = keep_first(&left, left.axes - 1), right_step = keep_first(&right, right.axes - 2);
    for (int64_t i = 0; i < out.count; i++) {
        const char *row = broadcast_address(&left, &out, i), *column = broadcast_address(&right, &out, i);
        double sum = 0;
        for (int64_t k = 0; k < depth; k++)
            sum += load(left.dtype, row + k * left_step) * load(right.dtype, column + k * right_step);
        double addend = plan->number[1] ? plan->number[1] * get_broadcast(plan->in[2], &out, i) : 0;
        put(&out, i, plan->number[0] * sum + addend);
    }
    return NULL;
}

#define FLOPS .flops = 2.0 * (double)out->count * (double)depth_of(a)
#define PRODUCT(Name)                                                                                      \
    OPERATOR(Name, (Tensor a, Tensor b, Tensor out, int8_t mode), multiply, .in = {a, b}, .out = {out}, \
             .number = {1}, FLOPS)

PRODUCT(Mm)
PRODUCT(Matmul)
PRODUCT(BatchMatMul)
OPERATOR(Addmm, (Tensor bias, Tensor a, Tensor b, Scalar beta, Scalar alpha, Tensor out, int8_t mode), multiply,
         .in = {a, b, bias}, .out = {out}, .number = {alpha->value, beta->value}, FLOPS)
