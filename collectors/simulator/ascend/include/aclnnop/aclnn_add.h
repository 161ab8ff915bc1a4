/* out = a + scale * b. */
#pragma once

#include "../aclnn/acl_meta.h"

OPTAP_BEGIN_API

aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor *a, const aclTensor *b, const aclScalar *scale, aclTensor *out,
                                     uint64_t *workspace_bytes, aclOpExecutor **executor);
aclnnStatus aclnnAdd(void *workspace, uint64_t workspace_bytes, aclOpExecutor *executor, aclrtStream stream);

OPTAP_END_API
