/* The arguments of aclnn operators, for building without CANN. */
#pragma once

#include "../acl/acl.h"

OPTAP_BEGIN_API

typedef int32_t aclnnStatus;
typedef struct aclTensor aclTensor;
typedef struct aclScalar aclScalar;
typedef struct aclOpExecutor aclOpExecutor;

aclTensor *aclCreateTensor(const int64_t *shape, uint64_t axes, aclDataType dtype, const int64_t *strides,
                           int64_t offset, aclFormat format, const int64_t *stored_shape, uint64_t stored_axes,
                           void *data);
aclScalar *aclCreateScalar(void *value, aclDataType dtype);
aclnnStatus aclDestroyTensor(const aclTensor *tensor);
aclnnStatus aclDestroyScalar(const aclScalar *scalar);

OPTAP_END_API
