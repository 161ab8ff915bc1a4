/* Making tensors, scalars and arrays, and reaching their elements. */
#include "tensors.h"

#include <math.h>
#include <stdlib.h>

#include "../short_floats.h"
#include "optap.h"

/* aclDataType */
enum { FLOAT32, FLOAT16, INT8, INT32, UINT8, INT16 = 6, INT64 = 9, FLOAT64 = 11, BOOL, BFLOAT16 = 27 };

#define EACH_C_TYPE(X) \
    X(FLOAT32, float) X(FLOAT64, double) X(INT8, int8_t) X(INT16, int16_t) X(INT32, int32_t) X(INT64, int64_t) \
    X(UINT8, uint8_t) X(BOOL, bool)

static int fraction_bits(int dtype) { return dtype == FLOAT16 ? FLOAT16_FRACTION_BITS : BFLOAT16_FRACTION_BITS; }

/* ---- Elements ---- */

int element_bytes(int dtype) {
#define SIZE(code, type) case code: return sizeof(type);
    switch (dtype) {
        EACH_C_TYPE(SIZE)
    default: return dtype == FLOAT16 || dtype == BFLOAT16 ? 2 : 0;
    }
}

double load(int dtype, const void *element) {
#define LOAD(code, type) case code: return (double)*(const type *)element;
    switch (dtype) {
        EACH_C_TYPE(LOAD)
    default: return widen(*(const uint16_t *)element, fraction_bits(dtype));
    }
}

char *broadcast_address(const aclTensor *tensor, const aclTensor *whole, int64_t index) {
    int64_t offset = 0;
    if (tensor->contiguous && tensor->count == whole->count) offset = index;
    else
        for (int own = tensor->axes - 1, axis = whole->axes - 1; own >= 0 && axis >= 0; own--, axis--) {
            offset += index % whole->shape[axis] % tensor->shape[own] * tensor->strides[own];
            index /= whole->shape[axis];
        }
    return tensor->data + offset * element_bytes(tensor->dtype);
}

char *address_of(const aclTensor *tensor, int64_t index) { return broadcast_address(tensor, tensor, index); }

double get(const aclTensor *tensor, int64_t index) { return get_broadcast(tensor, tensor, index); }

void put(const aclTensor *tensor, int64_t index, double value) {
    void *element = address_of(tensor, index);
#define STORE(code, type) case code: *(type *)element = (type)value; break;
    switch (tensor->dtype) {
        EACH_C_TYPE(STORE)
    default: *(uint16_t *)element = narrow(value, fraction_bits(tensor->dtype));
    }
}

struct lines lines_along(const aclTensor *tensor, int64_t axis) {
    if (axis < 0) axis += tensor->axes;
    struct lines lines = {1, 1, 1};
    for (int each = 0; each < tensor->axes; each++) {
        *(each == axis ? &lines.length : &lines.count) *= tensor->shape[each];
        if (each > axis) lines.step *= tensor->shape[each];
    }
    return lines;
}

/* ---- What programs call ---- */

/* Every layout is taken as plain, so the format and the storage's shape go unread. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* One with too many axes keeps only their number, for the operator to refuse. */
OPTAP_EXPORT aclTensor *aclCreateTensor(const int64_t *shape, uint64_t axes, int dtype, const int64_t *strides,
                                        int64_t offset, int format, const int64_t *stored_shape, uint64_t stored_axes,
                                        void *data) {
    aclTensor *tensor = malloc(sizeof *tensor);
    if (!tensor) return NULL;
    *tensor = (aclTensor){(char *)data + offset * element_bytes(dtype), dtype, (int)axes, 1, .contiguous = true};
    for (int axis = tensor->axes - 1; axis >= 0 && axes <= MOST_AXES; axis--) {
        tensor->shape[axis] = shape[axis];
        tensor->strides[axis] = strides ? strides[axis] : tensor->count;
        tensor->contiguous &= shape[axis] == 1 || tensor->strides[axis] == tensor->count;
        tensor->count *= shape[axis];
    }
    return tensor;
}

OPTAP_EXPORT aclScalar *aclCreateScalar(const void *value, int dtype) {
    aclScalar *scalar = malloc(sizeof *scalar);
    if (scalar) scalar->value = element_bytes(dtype) ? load(dtype, value) : NAN;
    return scalar;
}

static aclIntArray *create_array(int dtype, const char *values, uint64_t count) {
    aclIntArray *array = malloc(sizeof *array + count * sizeof *array->values);
    if (!array) return NULL;
    array->count = count;
    for (uint64_t i = 0; i < count; i++) array->values[i] = (int64_t)load(dtype, values + i * element_bytes(dtype));
    return array;
}

OPTAP_EXPORT aclIntArray *aclCreateIntArray(const void *values, uint64_t count) {
    return create_array(INT64, values, count);
}

OPTAP_EXPORT aclBoolArray *aclCreateBoolArray(const void *values, uint64_t count) {
    return create_array(BOOL, values, count);
}

/* A list owns its items. */
#define LIST(Item, items)                                                                              \
    OPTAP_EXPORT acl##Item##List *aclCreate##Item##List(const acl##Item *const *items, uint64_t count) { \
        acl##Item##List *list = malloc(sizeof *list + count * sizeof *items);                          \
        if (list) list->count = count;                                                                 \
        for (uint64_t i = 0; list && i < count; i++) list->items[i] = items[i];                        \
        return list;                                                                                   \
    }                                                                                                  \
    OPTAP_EXPORT int aclDestroy##Item##List(acl##Item##List *list) {                                   \
        for (uint64_t i = 0; list && i < list->count; i++) free((void *)list->items[i]);               \
        free(list);                                                                                    \
        return 0;                                                                                      \
    }

LIST(Tensor, tensors)
LIST(Scalar, scalars)

#define DESTROYER(type)                              \
    OPTAP_EXPORT int aclDestroy##type(void *object) { \
        free(object);                                \
        return 0;                                    \
    }

DESTROYER(Tensor)
DESTROYER(Scalar)
DESTROYER(IntArray)
DESTROYER(BoolArray)
