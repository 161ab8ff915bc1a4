/* The functions of acl_base.h that need no device, which are part of the top layer. */
#include <stdlib.h>

#include "include/acl/acl.h"
#include "short_floats.h"

struct aclDataBuffer {
    void *data;
};

size_t aclDataTypeSize(aclDataType dtype) {
    static const uint8_t sizes[] = {
        [ACL_INT8] = 1,    [ACL_UINT8] = 1, [ACL_BOOL] = 1,   [ACL_INT16] = 2,     [ACL_UINT16] = 2,
        [ACL_FLOAT16] = 2, [ACL_BF16] = 2,  [ACL_INT32] = 4,  [ACL_UINT32] = 4,    [ACL_FLOAT] = 4,
        [ACL_DOUBLE] = 8,  [ACL_INT64] = 8, [ACL_UINT64] = 8, [ACL_COMPLEX64] = 8, [ACL_COMPLEX128] = 16,
    };
    return (unsigned)dtype < sizeof sizes ? sizes[dtype] : 0;
}

aclFloat16 aclFloatToFloat16(float value) { return narrow(value, FLOAT16_FRACTION_BITS); }
float aclFloat16ToFloat(aclFloat16 value) { return (float)widen(value, FLOAT16_FRACTION_BITS); }

aclDataBuffer *aclCreateDataBuffer(void *data, size_t bytes) {
    (void)bytes;
    aclDataBuffer *buffer = malloc(sizeof *buffer);
    if (buffer) buffer->data = data;
    return buffer;
}

aclError aclDestroyDataBuffer(const aclDataBuffer *buffer) {
    if (!buffer) return ACL_ERROR_INVALID_PARAM;
    free((void *)buffer);
    return ACL_SUCCESS;
}

void *aclGetDataBufferAddr(const aclDataBuffer *buffer) { return buffer ? buffer->data : NULL; }
