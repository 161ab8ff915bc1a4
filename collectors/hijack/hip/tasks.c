/* What the hooks, the SDK and the tracer callback share: the call that caused a task, and the task's row. */
#include "hip.h"

__thread struct hip_current hip_current;

const struct hip_work *hip_current_work(void) { return hip_current.in_call ? &hip_current.work : NULL; }

struct hip_cause hip_claim_work(void) {
    struct hip_cause cause = hip_current.in_call ? hip_current.cause : HIP_UNKNOWN_CAUSE;
    if (!hip_current.in_call) {
        cause.origin = optap_current_origin(NULL);
        return cause;
    }
    if (hip_current.claimed) cause.bytes = 0; /* one fill can take several kernels */
    hip_current.claimed = true;
    return cause;
}

void hip_record_kernel(const struct hip_cause *cause, struct hip_times times, optap_text name, hip_dim3 grid,
                       hip_dim3 block) {
    optap_record_kernel(&(struct optap_kernel_record){
        .origin = cause->origin,
        .start_ns = times.start_ns,
        .duration_ns = times.duration_ns,
        .stream = cause->stream,
        .name = name,
        .device = cause->device,
        .grid = {grid.x, grid.y, grid.z},
        .block = {block.x, block.y, block.z},
        .engine = OPTAP_ENGINE_GPU,
        .timing = (uint8_t)times.timing,
    });
}

void hip_record_transfer(const struct hip_cause *cause, struct hip_times times) {
    optap_record_transfer(&(struct optap_transfer_record){
        .origin = cause->origin,
        .start_ns = times.start_ns,
        .duration_ns = times.duration_ns,
        .stream = cause->stream,
        .bytes = cause->bytes,
        .device = cause->device,
        .direction = cause->direction,
        .timing = (uint8_t)times.timing,
    });
}
