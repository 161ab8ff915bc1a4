/* Launches and transfers. Each is recorded once: by the SDK or HIP's tracer callback if one of them reports it,
 * or else here, at enqueue. */
#include <stdlib.h>
#include <string.h>

#include "hip.h"

static __thread struct {
    struct hip_work work;
    struct hip_cause cause;
    struct hip_stream stream;
    bool in_call, claimed;
} current;

static void describe(struct optap_call *call, const struct hip_work *work) {
    current.stream = hip_stream_of(call, work->stream);
    current.cause = (struct hip_cause){
        .origin = optap_call_origin(call),
        .stream = current.stream.number,
        .bytes = work->bytes,
        .grid = work->grid,
        .block = work->block,
        .device = current.stream.device,
        .is_transfer = work->is_transfer,
        .direction = (uint8_t)work->direction,
    };
}

void hip_begin_work(struct optap_call *call, const struct hip_work *work) {
    hip_sdk_follow_session();
    if (!call->recording) return;
    if (!hip_sdk_is_on() && hip_device_times_are_wanted()) hip_use_tracer();
    if (work->is_transfer) optap_note_copy(&call->memory, work->direction, work->ends[0], work->ends[1]);
    describe(call, work);
    /* Already now, since the SDK may report the task before the call returns. */
    hip_declare_device(current.cause.device, false);
    current.work = *work;
    current.in_call = true;
    current.claimed = false;
}

const struct hip_work *hip_current_work(void) { return current.in_call ? &current.work : NULL; }

struct hip_cause hip_claim_work(void) {
    struct hip_cause cause = current.in_call ? current.cause : HIP_UNKNOWN_CAUSE;
    if (!current.in_call) {
        cause.origin = optap_current_origin(NULL);
        return cause;
    }
    if (current.claimed) cause.bytes = 0; /* one fill can take several kernels */
    current.claimed = true;
    return cause;
}

/* With this setting HIP's own threads talk to the device, so the SDK claims nothing during the call. */
static bool dispatches_later(void) {
    static int answer = -1;
    if (__atomic_load_n(&answer, __ATOMIC_RELAXED) < 0) {
        const char *direct = getenv("AMD_DIRECT_DISPATCH");
        __atomic_store_n(&answer, direct && (strcmp(direct, "0") == 0 || strcmp(direct, "false") == 0),
                         __ATOMIC_RELAXED);
    }
    return __atomic_load_n(&answer, __ATOMIC_RELAXED);
}

/* The SDK sees every kernel, but not the copies that HIP makes with the CPU. */
static bool is_reported(const struct hip_work *work) {
    return current.claimed || (hip_sdk_is_tracing() && (!work->is_transfer || dispatches_later()));
}

static optap_text name_of(const struct hip_work *work) {
    if (work->stub) return hip_name_of_stub(work->stub, work->stream);
    return work->function ? hip_name_of_function(work->function) : optap_intern_string("(graph)");
}

void hip_end_work(struct optap_call *call, const struct hip_work *work) {
    bool is_first = current.in_call;
    current.in_call = false;
    hip_tracer_call_ended((int)call->result == 0);
    if ((int)call->result != 0 || !call->recording) return;
    if (!is_first) describe(call, work);
    hip_declare_device(current.cause.device, true);
    if (is_reported(work) || (work->is_transfer && work->bytes == 0) || hip_captures(&current.stream)) return;
    struct hip_times times = {call->start_ns, call->end_ns - call->start_ns, OPTAP_TIMING_ENQUEUE};
    if (work->is_transfer) {
        hip_record_transfer(&current.cause, times);
    } else {
        if (hip_device_times_are_wanted()) hip_use_tracer();
        if (hip_tracer_is_on()) hip_sdk_give_up();
        else hip_explain_enqueue_times();
        hip_record_kernel(&current.cause, times, name_of(work), work->grid, work->block);
    }
}

/* Around an optap.profile() block. */
OPTAP_EXPORT void optap_hip_resume(void) { hip_sdk_follow_session(); }

OPTAP_EXPORT void optap_hip_flush(void) {
    hip_sdk_flush();
    hip_tracer_flush();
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
