/* Launches and transfers. Each is recorded once: by the SDK or HIP's tracer callback if one of them reports it,
 * or else here, at enqueue. */
#include <stdlib.h>
#include <string.h>

#include "hip.h"

static void describe(struct optap_call *call, const struct hip_work *work) {
    hip_current.stream = hip_stream_of(call, work->stream);
    hip_current.cause = (struct hip_cause){
        .origin = optap_call_origin(call),
        .stream = hip_current.stream.number,
        .bytes = work->bytes,
        .grid = work->grid,
        .block = work->block,
        .device = hip_current.stream.device,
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
    hip_declare_device(hip_current.cause.device, false);
    hip_current.work = *work;
    hip_current.in_call = true;
    hip_current.claimed = false;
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
    return hip_current.claimed || (hip_sdk_is_tracing() && (!work->is_transfer || dispatches_later()));
}

static optap_text name_of(const struct hip_work *work) {
    if (work->stub) return hip_name_of_stub(work->stub, work->stream);
    return work->function ? hip_name_of_function(work->function) : optap_intern_string("(graph)");
}

void hip_end_work(struct optap_call *call, const struct hip_work *work) {
    bool is_first = hip_current.in_call;
    hip_current.in_call = false;
    hip_tracer_call_ended((int)call->result == 0);
    if ((int)call->result != 0 || !call->recording) return;
    if (!is_first) describe(call, work);
    hip_declare_device(hip_current.cause.device, true);
    if (is_reported(work) || (work->is_transfer && work->bytes == 0) || hip_captures(&hip_current.stream)) return;
    struct hip_times times = {call->start_ns, call->end_ns - call->start_ns, OPTAP_TIMING_ENQUEUE};
    if (work->is_transfer) {
        hip_record_transfer(&hip_current.cause, times);
    } else {
        if (hip_device_times_are_wanted()) hip_use_tracer();
        if (hip_tracer_is_on()) hip_sdk_give_up();
        else hip_explain_enqueue_times();
        hip_record_kernel(&hip_current.cause, times, name_of(work), work->grid, work->block);
    }
}

/* Around an optap.profile() block. */
OPTAP_EXPORT void optap_hip_resume(void) { hip_sdk_follow_session(); }

OPTAP_EXPORT void optap_hip_flush(void) {
    hip_sdk_flush();
    hip_tracer_flush();
}
