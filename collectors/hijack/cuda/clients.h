/* What the hooks in hooks/cupti.c tell the probe of CUPTI's other clients. Its own calls pass those hooks too. */
#pragma once

#include "optap.h"

/* Before a call that takes its caller for CUPTI's only client. */
OPTAP_EXPORT void optap_cuda_yield(void);

/* Around cuptiSubscribe_v2. */
OPTAP_EXPORT void optap_cuda_before_subscriber(bool shares);
OPTAP_EXPORT void optap_cuda_after_subscriber(bool is_sharing);

OPTAP_EXPORT void optap_cuda_subscriber_left(void);
