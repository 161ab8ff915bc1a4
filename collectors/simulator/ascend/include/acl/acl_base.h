/* Data types, and what CANN says of itself. */
#include "acl.h"

#ifndef OPTAP_ACL_BASE_H
#define OPTAP_ACL_BASE_H

typedef uint16_t aclFloat16;
typedef struct aclDataBuffer aclDataBuffer;

typedef enum {
    ACL_DT_UNDEFINED = -1,
    ACL_FLOAT,
    ACL_FLOAT16,
    ACL_INT8,
    ACL_INT32,
    ACL_UINT8,
    ACL_INT16 = 6,
    ACL_UINT16,
    ACL_UINT32,
    ACL_INT64,
    ACL_UINT64,
    ACL_DOUBLE,
    ACL_BOOL,
    ACL_COMPLEX64 = 16,
    ACL_COMPLEX128,
    ACL_BF16 = 27,
} aclDataType;

typedef enum { ACL_FORMAT_UNDEFINED = -1, ACL_FORMAT_NCHW, ACL_FORMAT_NHWC, ACL_FORMAT_ND } aclFormat;

size_t aclDataTypeSize(aclDataType dtype);
aclFloat16 aclFloatToFloat16(float value);
float aclFloat16ToFloat(aclFloat16 value);
aclDataBuffer *aclCreateDataBuffer(void *data, size_t bytes);
aclError aclDestroyDataBuffer(const aclDataBuffer *buffer);
void *aclGetDataBufferAddr(const aclDataBuffer *buffer);

#define ACL_PKG_VERSION_MAX_SIZE 128

typedef enum {
    ACL_CANN_ATTR_UNDEFINED = -1,
    ACL_CANN_ATTR_INF_NAN,
    ACL_CANN_ATTR_BF16,
    ACL_CANN_ATTR_JIT_COMPILE,
} aclCannAttr;

#endif
