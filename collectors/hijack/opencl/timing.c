/* Reads the device times of complete commands, and places them on the host's clock. */
#include "layer.h"

bool read_times(struct command *command) {
    return command->timed = ASK(clGetEventProfilingInfo, command->event, CL_PROFILING_COMMAND_START, command->start) &&
                            ASK(clGetEventProfilingInfo, command->event, CL_PROFILING_COMMAND_END, command->end);
}

static int64_t call_ns(const struct command *command) { return command->returned_ns - command->called_ns; }

/* A command cannot run for longer than the host knew of it, give or take the clocks' rates and ticks. */
static bool possible(const struct command *command, int64_t seen_ns) {
    int64_t known_for_ns = seen_ns - command->called_ns;
    uint64_t duration_ns = command->end - command->start;
    return command->timed && command->start && command->end >= command->start &&
           (duration_ns <= (uint64_t)known_for_ns ||
            (double)duration_ns <= (double)known_for_ns * (1 + OPTAP_CLOCK_MAX_DRIFT) + OPTAP_CLOCK_JUMP_NS);
}

/* A command brackets the device's clock: it was queued during its call, and had ended when it was seen. */
static void observe_clock(const struct command *command, int64_t seen_ns) {
    cl_ulong queued;
    bool has_queued = ASK(clGetEventProfilingInfo, command->event, CL_PROFILING_COMMAND_QUEUED, queued) && queued &&
                      queued <= command->start;
    cl_ulong moment = has_queued ? queued : command->start;
    int64_t latest_ns = (int64_t)((uint64_t)seen_ns - (command->end - moment));
    if (has_queued && command->returned_ns < latest_ns) latest_ns = command->returned_ns;
    optap_clock_observe(&command->stream.device->clock, command->called_ns, moment, latest_ns);
}

/* The clock keeps only its tightest bracket: that of the quickest call, or of the command seen soonest after its end. */
static void observe_tightest(struct command *const *commands, size_t count, int64_t seen_ns) {
    const struct command *quickest = NULL, *latest = NULL;
    for (size_t i = 0; i < count; i++) {
        const struct command *command = commands[i];
        if (!possible(command, seen_ns)) continue;
        if (!quickest || call_ns(command) < call_ns(quickest)) quickest = command;
        if (!latest || command->end > latest->end) latest = command;
    }
    if (quickest) observe_clock(quickest, seen_ns);
    if (latest != quickest) observe_clock(latest, seen_ns);
}

/* The mapping shifts a little as samples arrive, which must not put an effect before its cause. */
static int64_t host_start(const struct command *command, int64_t seen_ns, struct progress *progress) {
    int64_t duration_ns = (int64_t)(command->end - command->start);
    int64_t start_ns = optap_clock_to_host(&command->stream.device->clock, command->start);
    if (start_ns > seen_ns - duration_ns) start_ns = seen_ns - duration_ns;
    if (start_ns < command->called_ns) start_ns = command->called_ns;
    if (command->start >= progress->device_ns && start_ns < progress->host_ns) start_ns = progress->host_ns;
    *progress = (struct progress){command->end, start_ns + duration_ns};
    return start_ns;
}

void record_batch(struct command *const *commands, size_t count, struct progress *progress) {
    int64_t seen_ns = optap_now();
    observe_tightest(commands, count, seen_ns);
    for (size_t i = 0; i < count; i++) {
        struct command *command = commands[i];
        if (possible(command, seen_ns))
            record_work(&command->work, &command->stream, OPTAP_TIMING_DEVICE, host_start(command, seen_ns, progress),
                        (int64_t)(command->end - command->start));
        else if (command->timed) /* the collector counts a start of zero as invalid */
            record_work(&command->work, &command->stream, OPTAP_TIMING_DEVICE, 0, 0);
        else
            record_work(&command->work, &command->stream, OPTAP_TIMING_ENQUEUE, command->called_ns, call_ns(command));
    }
}
