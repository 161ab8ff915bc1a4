/* Hooks on streams, events and waits, and on the calls that are only reported. */
#include "tasks.h"

/* What a wait has seen finish goes to the ring at once, in case the program dies next. */
OPTAP_HOOK_FAMILY(wait,
                  "rtStreamSynchronize rtStreamSynchronizeWithTimeout rtEventSynchronize rtEventSynchronizeWithTimeout "
                  "rtDeviceSynchronize rtDeviceSynchronizeWithTimeout rtsDeviceSynchronize"
                  ACL(aclrtSynchronizeStream) ACL(aclrtSynchronizeStreamWithTimeout) ACL(aclrtSynchronizeEvent)
                  ACL(aclrtSynchronizeEventWithTimeout) ACL(aclrtSynchronizeDevice)
                  ACL(aclrtSynchronizeDeviceWithTimeout), 0, (word a, word b), (a, b)) {
    if (OPTAP_FORWARD(a, b) == 0) read_own_events();
}

static void *updating; /* the streams between the two calls below */

bool is_updating_graph(const void *stream) {
    if (!__atomic_load_n(&updating, __ATOMIC_RELAXED)) return false;
    HOLD(tables_lock);
    return span_at(&updating, stream);
}

static void forget_update(const void *stream) {
    HOLD(tables_lock);
    remove_span(&updating, span_at(&updating, stream));
}

OPTAP_HOOK_FAMILY(begin_update, "rtsStreamBeginTaskUpdate" ACL(aclmdlRICaptureTaskUpdateBegin), 0,
                  (void *stream, word tasks), (stream, tasks)) {
    if (OPTAP_FORWARD(stream, tasks) != 0) return;
    HOLD(tables_lock);
    add_span(&updating, stream, 0, sizeof(struct span));
}

/* The update ends even if this fails, as it does when some task was left out. */
OPTAP_HOOK_FAMILY(end_update, "rtsStreamEndTaskUpdate" ACL(aclmdlRICaptureTaskUpdateEnd), 0, (void *stream), (stream)) {
    forget_update(stream);
}

OPTAP_HOOK_FAMILY(destroy_stream, "rtStreamDestroy" ACL(aclrtDestroyStream), 0, (void *stream), (stream)) {
    forget_update(stream);
    settle_events((struct selection){ON_STREAM, .handle = stream}, true);
}

OPTAP_HOOK_FAMILY(abandon_stream, "rtStreamDestroyForce" ACL(aclrtDestroyStreamForce), 0, (void *stream), (stream)) {
    forget_update(stream);
    settle_events((struct selection){ON_STREAM, .handle = stream}, false);
}

/* The program must not run out of events because of ours. Some kinds take their resource only when recorded. */
OPTAP_HOOK_FAMILY(take_event,
                  "rtEventCreate rtEventCreateWithFlag rtEventCreateExWithFlag rtEventRecord" ACL(aclrtCreateEvent)
                  ACL(aclrtCreateEventWithFlag) ACL(aclrtCreateEventExWithFlag) ACL(aclrtRecordEvent)
                  ACL(aclrtRecordEventWithFlag), 0, (word a, word b, word c), (a, b, c)) {
    if (OPTAP_FORWARD(a, b, c) != RT_ERROR_NO_EVENT_RESOURCE || !stop_using_events()) return;
    optap_warn("the program needs all of its Ascend device's events, so later work has only its enqueue time");
    call->result = original(a, b, c);
}

OPTAP_HOOK_FAMILY(reported,
                  "rtGetDeviceCount rtGetSocVersion rtStreamCreate rtStreamCreateWithFlags rtsStreamCreate "
                  "rtStreamQuery rtStreamWaitEvent rtStreamWaitEventWithTimeout rtEventDestroy rtEventReset "
                  "rtEventQuery rtEventQueryStatus rtEventElapsedTime rtEventGetTimeStamp rtStreamBeginCapture "
                  "rtStreamEndCapture rtMallocPhysical rtFreePhysical"
                  ACL(aclInit) ACL(aclrtGetDeviceCount) ACL(aclrtCreateStream) ACL(aclrtCreateStreamWithConfig)
                  ACL(aclrtStreamQuery) ACL(aclrtStreamWaitEvent) ACL(aclrtStreamWaitEventWithTimeout)
                  ACL(aclrtDestroyEvent) ACL(aclrtResetEvent) ACL(aclrtQueryEvent) ACL(aclrtQueryEventStatus)
                  ACL(aclrtEventElapsedTime) ACL(aclrtEventGetTimestamp) ACL(aclmdlRICaptureBegin)
                  ACL(aclmdlRICaptureEnd) ACL(aclmdlRIExecute) ACL(aclrtMallocPhysical) ACL(aclrtFreePhysical),
                  0, (word a, word b, word c, word d), (a, b, c, d)) {}
