/* The arguments of aclnn operators. Elements are numbered in row-major order, and computed on as doubles. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MOST_AXES 8

typedef struct {
    char *data;
    int dtype, axes;
    int64_t count, shape[MOST_AXES], strides[MOST_AXES];
    bool contiguous;
} aclTensor;

typedef struct {
    double value;
} aclScalar;

typedef struct {
    uint64_t count;
    int64_t values[];
} aclIntArray, aclBoolArray;

typedef struct {
    uint64_t count;
    const aclTensor *tensors[];
} aclTensorList;

typedef struct {
    uint64_t count;
    const aclScalar *scalars[];
} aclScalarList;

int element_bytes(int dtype); /* zero for a type that is not simulated */
double load(int dtype, const void *element);

char *address_of(const aclTensor *tensor, int64_t index);
double get(const aclTensor *tensor, int64_t index);
void put(const aclTensor *tensor, int64_t index, double value);

/* Where element `index` of `whole` comes from, when `tensor` is broadcast to its shape. */
char *broadcast_address(const aclTensor *tensor, const aclTensor *whole, int64_t index);

static inline double get_broadcast(const aclTensor *tensor, const aclTensor *whole, int64_t index) {
    return load(tensor->dtype, broadcast_address(tensor, whole, index));
}

/* A tensor as lines of `length` elements along one axis. */
struct lines {
    int64_t count, length, step;
};

struct lines lines_along(const aclTensor *tensor, int64_t axis); /* which may count from the end */

static inline int64_t in_line(struct lines lines, int64_t line, int64_t place) {
    return (line / lines.step * lines.length + place) * lines.step + line % lines.step;
}
