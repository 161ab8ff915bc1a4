/* Which context and stream a task goes to, when it runs, and waiting for it. */
#include <errno.h>

#include "optap.h"
#include "state.h"

#define LONGEST_TASK_NS 1e15 /* keeps an absurd cost from overflowing the clock */

__thread struct context *selected_context;
static int32_t next_stream_id;
static __thread int64_t last_start_ns, last_duration_ns;

struct context *current_context(void) { return find_handle(CONTEXT, selected_context); }

struct stream *create_stream(struct context *context) {
    struct stream *stream = create_handle(STREAM, sizeof *stream);
    if (!stream) return NULL;
    *stream = (struct stream){.context = context, .next = context->streams, .id = next_stream_id++};
    return context->streams = stream;
}

rtError_t find_stream(rtStream_t handle, struct stream **stream) {
    struct context *context = current_context();
    if (!context) return ACL_ERROR_RT_CONTEXT_NULL;
    *stream = handle ? find_handle(STREAM, handle) : context->default_stream;
    return *stream && (*stream)->context == context ? RT_ERROR_NONE : ACL_ERROR_RT_STREAM_CONTEXT;
}

int64_t context_idle_at(const struct context *context) {
    int64_t moment_ns = 0;
    for (const struct stream *stream = context->streams; stream; stream = stream->next)
        moment_ns = later(moment_ns, stream->idle_at_ns);
    return moment_ns;
}

rtError_t copy_stream(rtStream_t handle, struct stream *copy) {
    LOCKED;
    struct stream *stream;
    rtError_t error = find_stream(handle, &stream);
    if (!error) *copy = *stream;
    return error;
}

int64_t schedule(struct stream *stream, double work_ns) {
    if (!(work_ns > 0)) work_ns = 0;
    last_start_ns = later(optap_now(), stream ? stream->idle_at_ns : 0);
    last_duration_ns = (int64_t)(model()->launch_ns + (work_ns < LONGEST_TASK_NS ? work_ns : LONGEST_TASK_NS) + 0.5);
    if (stream) stream->idle_at_ns = last_start_ns + last_duration_ns;
    return last_start_ns + last_duration_ns;
}

void optapSimLastTask(int64_t *start_ns, int64_t *duration_ns) {
    *start_ns = last_start_ns;
    *duration_ns = last_duration_ns;
}

bool wait_until(int64_t moment_ns, int32_t timeout_ms) {
    int64_t now_ns = optap_now(), deadline_ns = now_ns + (int64_t)timeout_ms * 1000000;
    bool in_time = timeout_ms < 0 || moment_ns <= deadline_ns;
    int64_t wake_ns = in_time ? moment_ns : deadline_ns;
    struct timespec wake = {wake_ns / 1000000000, wake_ns % 1000000000};
    while (wake_ns > now_ns && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL) == EINTR) {}
    return in_time;
}
