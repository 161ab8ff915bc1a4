/* Sees any other client come to CUPTI, whatever its language or release, so that the probe can make room first. */
#include "../clients.h"
#include "../cupti_abi.h"
#include "hook.h"

const struct optap_hooked_runtime optap_hooked_runtime = {OPTAP_RUNTIME_CUDA, .missing_status = 999};

/* Not every client subscribes: Kineto may only register its buffers. Those named _v2 need a subscriber. */
OPTAP_HOOK_FAMILY(sole_use,
                  "cuptiSubscribe cuptiActivity* cuptiFinalize cuptiProfilerInitialize cuptiSetThreadIdType "
                  "cuptiGetTimestamp !*_v2 !cuptiActivityGet* !cuptiActivityFlushAll !*ExternalCorrelationId",
                  OPTAP_UNREPORTED, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f)) {
    optap_cuda_yield();
}

OPTAP_HOOK_FAMILY(subscribe, "cuptiSubscribe_v2", OPTAP_UNREPORTED,
                  (void **subscriber, void *callback, void *user, struct subscriber_parameters *parameters),
                  (subscriber, callback, user, parameters)) {
    bool shares = parameters && parameters->size > offsetof(struct subscriber_parameters, shares) && parameters->shares;
    optap_cuda_before_subscriber(shares);
    optap_cuda_after_subscriber(OPTAP_FORWARD(subscriber, callback, user, parameters) == RESULT_SUCCESS && shares);
}

OPTAP_HOOK_FAMILY(unsubscribe, "cuptiUnsubscribe", OPTAP_UNREPORTED, (void *subscriber), (subscriber)) {
    if (OPTAP_FORWARD(subscriber) == RESULT_SUCCESS) optap_cuda_subscriber_left();
}
