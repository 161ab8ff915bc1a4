/* Chooses where each task's times come from: the simulator, else msPTI, else events, else its enqueue. */
#include "tasks.h"

static int choose_timer(struct task *task) {
    if (!optap_recording()) return UNRECORDED;
    if (is_updating_graph(task->stream)) return UNRECORDED; /* and the runtime would refuse an event */
    if (runtime_is_simulated()) return BY_SIMULATOR;
    if (task->stream == NO_STREAM) return BY_ENQUEUE;
    /* Captured work runs only when its graph does, and an event recorded now would become part of that graph. */
    if (is_capturing(task->stream)) return UNRECORDED;
    if (task->kind != TRANSFER && task->kind != RANDOM && mspti_running()) return BY_MSPTI;
    return timing_allowed(OPTAP_TIMING_EVENT) && begin_events(task) ? BY_EVENTS : BY_ENQUEUE;
}

void begin_task(struct task *task, void *stream) {
    task->stream = stream;
    if (stream != NO_STREAM) keep_mspti_to_one_device();
    task->timer = choose_timer(task);
    task->generation = optap_generation();
    if (task->timer == BY_MSPTI && begin_mspti(task)) begin_events(task);
}

void end_task(struct task *task, struct optap_call *call) {
    bool enqueued = task->timer != UNRECORDED && call->recording && (int)call->result == 0;
    if (task->events && enqueued) mark_end(task);
    if (enqueued) {
        int64_t start_ns = call->start_ns, duration_ns = call->end_ns - call->start_ns;
        if (task->timer == BY_SIMULATOR) read_simulated_times(&start_ns, &duration_ns);
        struct optap_work *work = &task->work;
        optap_time_work(work, task->timer == BY_SIMULATOR ? OPTAP_TIMING_SIMULATED : OPTAP_TIMING_ENQUEUE, start_ns,
                        duration_ns);
        work->origin = optap_call_origin(call);
        OPTAP_WORK_FIELD(work, device) = this_device();
        OPTAP_WORK_FIELD(work, stream) = task->stream == NO_STREAM ? -1 : read_stream_id(task->stream);
        if (task->timer == BY_EVENTS) optap_await(1);
        else if (task->timer != BY_MSPTI) optap_record_work(work);
    }
    if (task->timer == BY_MSPTI) {
        if (end_mspti(task, enqueued)) flush_mspti();
        if (enqueued) wake_poller();
    }
    if (task->events && end_events(task, enqueued)) wake_poller();
}
