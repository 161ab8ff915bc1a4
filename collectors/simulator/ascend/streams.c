/* The runtime's functions for streams and events. */
#include "optap.h"
#include "state.h"

struct event {
    bool timed;
    int64_t reached_at_ns; /* zero until recorded */
};

static int event_count;

/* ---- Streams ---- */

static rtError_t open_stream(rtStream_t *handle, int32_t priority, uint32_t flags) {
    if (!handle) return ACL_ERROR_RT_PARAM_INVALID;
    {
        LOCKED;
        if (!current_context()) return ACL_ERROR_RT_CONTEXT_NULL;
        struct stream *stream = *handle = create_stream(current_context());
        if (!stream) return ACL_ERROR_RT_MEMORY_ALLOCATION;
        stream->priority = priority, stream->flags = flags;
    }
    announce_stream(*handle, true);
    return RT_ERROR_NONE;
}

rtError_t rtStreamCreate(rtStream_t *handle, int32_t priority) { return open_stream(handle, priority, 0); }

rtError_t rtStreamCreateWithFlags(rtStream_t *handle, int32_t priority, uint32_t flags) {
    return open_stream(handle, priority, flags);
}

static rtError_t close_stream(rtStream_t handle, int32_t timeout_ms) {
    if (!handle) return ACL_ERROR_RT_PARAM_INVALID;
    if (copy_stream(handle, &(struct stream){0}) == 0) announce_stream(handle, false);
    int64_t idle_at_ns;
    {
        LOCKED;
        struct stream *stream;
        rtError_t error = find_stream(handle, &stream);
        if (error) return error;
        struct stream **link = &stream->context->streams;
        while (*link != stream) link = &(*link)->next;
        *link = stream->next;
        idle_at_ns = stream->idle_at_ns;
        destroy_handle(stream);
    }
    wait_until(idle_at_ns, timeout_ms);
    return RT_ERROR_NONE;
}

rtError_t rtStreamDestroy(rtStream_t handle) { return close_stream(handle, -1); }
rtError_t rtStreamDestroyForce(rtStream_t handle) { return close_stream(handle, 0); }

static rtError_t await_stream(rtStream_t handle, int32_t timeout_ms, rtError_t if_busy) {
    if (!await_values(handle, false, timeout_ms)) return if_busy;
    struct stream stream;
    rtError_t error = copy_stream(handle, &stream);
    return error || wait_until(stream.idle_at_ns, timeout_ms) ? error : if_busy;
}

rtError_t rtStreamSynchronize(rtStream_t handle) { return await_stream(handle, -1, RT_ERROR_NONE); }
rtError_t rtStreamQuery(rtStream_t handle) { return await_stream(handle, 0, ACL_ERROR_RT_STREAM_NOT_COMPLETE); }

rtError_t rtStreamSynchronizeWithTimeout(rtStream_t handle, int32_t timeout_ms) {
    return await_stream(handle, timeout_ms, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
}

rtError_t rtGetStreamId(rtStream_t handle, int32_t *id) {
    struct stream stream;
    rtError_t error = id ? copy_stream(handle, &stream) : ACL_ERROR_RT_PARAM_INVALID;
    if (!error) *id = stream.id;
    return error;
}

/* Graphs are not simulated, so no stream is ever capturing. */
rtError_t rtStreamGetCaptureInfo(rtStream_t handle, int *status, void **graph) {
    if (status) *status = 0;
    if (graph) *graph = NULL;
    return copy_stream(handle, &(struct stream){0});
}

/* ---- Events ---- */

static rtError_t create_event(rtEvent_t *handle, uint32_t flags) {
    if (!handle) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    if (!current_context()) return ACL_ERROR_RT_CONTEXT_NULL;
    if (event_count >= model()->max_events) return ACL_ERROR_RT_NO_EVENT_RESOURCE;
    struct event *event = create_handle(EVENT, sizeof *event);
    if (!event) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    event->timed = flags & RT_EVENT_TIME_LINE;
    event_count++;
    *handle = event;
    return RT_ERROR_NONE;
}

rtError_t rtEventCreate(rtEvent_t *handle) { return create_event(handle, RT_EVENT_TIME_LINE); }
rtError_t rtEventCreateWithFlag(rtEvent_t *handle, uint32_t flags) { return create_event(handle, flags); }
rtError_t rtEventCreateExWithFlag(rtEvent_t *handle, uint32_t flags) { return create_event(handle, flags); }

rtError_t rtEventDestroy(rtEvent_t handle) {
    LOCKED;
    if (!find_handle(EVENT, handle)) return ACL_ERROR_RT_PARAM_INVALID;
    destroy_handle(handle);
    event_count--;
    return RT_ERROR_NONE;
}

enum event_use { RECORD, RESET, AWAIT };

static rtError_t use_event(rtEvent_t event_handle, rtStream_t stream_handle, enum event_use use) {
    LOCKED;
    struct event *event = find_handle(EVENT, event_handle);
    struct stream *stream;
    rtError_t error = event ? find_stream(stream_handle, &stream) : ACL_ERROR_RT_PARAM_INVALID;
    if (error) return error;
    if (use == AWAIT) stream->idle_at_ns = later(stream->idle_at_ns, event->reached_at_ns);
    else event->reached_at_ns = use == RECORD ? later(optap_now(), stream->idle_at_ns) : 0;
    return RT_ERROR_NONE;
}

rtError_t rtEventRecord(rtEvent_t event, rtStream_t stream) { return use_event(event, stream, RECORD); }
rtError_t rtEventReset(rtEvent_t event, rtStream_t stream) { return use_event(event, stream, RESET); }
rtError_t rtStreamWaitEvent(rtStream_t stream, rtEvent_t event) { return use_event(event, stream, AWAIT); }

static bool copy_event(rtEvent_t handle, struct event *copy) {
    LOCKED;
    struct event *event = find_handle(EVENT, handle);
    if (event) *copy = *event;
    return event != NULL;
}

static rtError_t await_event(rtEvent_t handle, int32_t timeout_ms, rtError_t if_busy) {
    struct event event;
    if (!copy_event(handle, &event)) return ACL_ERROR_RT_PARAM_INVALID;
    return wait_until(event.reached_at_ns, timeout_ms) ? RT_ERROR_NONE : if_busy;
}

rtError_t rtEventSynchronize(rtEvent_t handle) { return await_event(handle, -1, RT_ERROR_NONE); }
rtError_t rtEventQuery(rtEvent_t handle) { return await_event(handle, 0, ACL_ERROR_RT_EVENT_NOT_COMPLETE); }

rtError_t rtEventSynchronizeWithTimeout(rtEvent_t handle, int32_t timeout_ms) {
    return await_event(handle, timeout_ms, ACL_ERROR_RT_EVENT_SYNC_TIMEOUT);
}

rtError_t rtEventQueryStatus(rtEvent_t handle, int *complete) {
    struct event event;
    if (!complete || !copy_event(handle, &event)) return ACL_ERROR_RT_PARAM_INVALID;
    *complete = event.reached_at_ns <= optap_now();
    return RT_ERROR_NONE;
}

static rtError_t read_time(rtEvent_t handle, int64_t *moment_ns) {
    struct event event;
    if (!copy_event(handle, &event)) return ACL_ERROR_RT_PARAM_INVALID;
    *moment_ns = event.reached_at_ns;
    bool stamped = event.timed && event.reached_at_ns && event.reached_at_ns <= optap_now();
    return stamped ? RT_ERROR_NONE : ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID;
}

rtError_t rtEventElapsedTime(float *ms, rtEvent_t start, rtEvent_t end) {
    int64_t start_ns, end_ns;
    rtError_t error = ms ? read_time(start, &start_ns) : ACL_ERROR_RT_PARAM_INVALID;
    if (error || (error = read_time(end, &end_ns))) return error;
    if (end_ns < start_ns) return ACL_ERROR_RT_EVENT_TIMESTAMP_REVERSAL;
    *ms = (float)((double)(end_ns - start_ns) / 1e6);
    return RT_ERROR_NONE;
}

rtError_t rtEventGetTimeStamp(uint64_t *us, rtEvent_t handle) {
    int64_t moment_ns;
    rtError_t error = us ? read_time(handle, &moment_ns) : ACL_ERROR_RT_PARAM_INVALID;
    if (!error) *us = (uint64_t)(moment_ns - model()->booted_ns) / 1000;
    return error;
}
