/* out = a + scale * b. */
#pragma once

#include "../aclnn/acl_meta.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor *a, const aclTensor *b, const aclScalar *scale, aclTensor *out,
                                     uint64_t *workspace_bytes, aclOpExecutor **executor);
aclnnStatus aclnnAdd(void *workspace, uint64_t workspace_bytes, aclOpExecutor *executor, aclrtStream stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
