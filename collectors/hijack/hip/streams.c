/* Streams: their numbers, their devices, and whether they are being captured into a graph. */
#include <string.h>

#include "../spans.h"
#include "hip.h"

struct known_stream {
    struct span handle;
    struct hip_stream stream;
};

static void *streams;
static int64_t last_number;
static __thread int64_t own_default_number;
static bool has_captured;
static int open_captures;

static int64_t new_number(void) { return __atomic_add_fetch(&last_number, 1, __ATOMIC_RELAXED); }

static bool uses_per_thread_default(const struct optap_call *call) {
    size_t length = strlen(call->name);
    return length > 4 && strcmp(call->name + length - 4, "_spt") == 0;
}

struct hip_stream hip_stream_of(const struct optap_call *call, void *handle) {
    if (!handle && uses_per_thread_default(call)) handle = HIP_STREAM_PER_THREAD;
    struct hip_stream stream = {handle, 0, HIP_DEVICE(optap_current_device())};
    if (handle == HIP_STREAM_PER_THREAD) {
        if (!own_default_number) own_default_number = new_number();
        stream.number = own_default_number;
    } else if (handle && handle != HIP_STREAM_LEGACY) {
        HOLD(tables_lock);
        struct known_stream *known = span_at(&streams, handle);
        if (known) return known->stream;
        known = add_span(&streams, handle, 0, sizeof *known);
        stream.number = known ? new_number() : -1;
        if (known) known->stream = stream;
    }
    return stream;
}

bool hip_captures(const struct hip_stream *stream) {
    /* The default stream cannot be captured, and asking about it during a capture is an error. */
    if (!__atomic_load_n(&has_captured, __ATOMIC_RELAXED) || !stream->number) return false;
    int status = 0;
    return OPTAP_CALL_ORIGINAL(hipStreamIsCapturing, (void *, int *), stream->handle, &status) == 0 && status != 0;
}

static void forget_stream(void *handle) {
    HOLD(tables_lock);
    remove_span(&streams, span_at(&streams, handle));
}

/* A stream stays with the device that was current when it was made. */
#define CREATION_HOOK(name, parameters, arguments) \
    OPTAP_HOOK(name, parameters, arguments) {      \
        if (OPTAP_FORWARD arguments != 0) return;  \
        forget_stream(*stream);                    \
        hip_stream_of(call, *stream);              \
    }

CREATION_HOOK(hipStreamCreate, (void **stream), (stream))
CREATION_HOOK(hipStreamCreateWithFlags, (void **stream, unsigned flags), (stream, flags))
CREATION_HOOK(hipStreamCreateWithPriority, (void **stream, unsigned flags, int priority), (stream, flags, priority))
CREATION_HOOK(hipExtStreamCreateWithCUMask, (void **stream, uint32_t words, const uint32_t *mask),
              (stream, words, mask))

/* Forgotten first: once it is destroyed, another thread may be given the same handle. */
OPTAP_HOOK(hipStreamDestroy, (void *stream), (stream)) { forget_stream(stream); }

bool hip_any_capture_is_open(void) { return __atomic_load_n(&open_captures, __ATOMIC_RELAXED) > 0; }

static void note_capture(void) {
    __atomic_store_n(&has_captured, true, __ATOMIC_RELAXED);
    __atomic_add_fetch(&open_captures, 1, __ATOMIC_RELAXED);
}

HIP_HOOK(hipStreamBeginCapture, (void *stream, int mode), (stream, mode)) {
    if (OPTAP_FORWARD(stream, mode) == 0) note_capture();
}

OPTAP_HOOK(hipStreamBeginCaptureToGraph, (void *stream, void *graph, void *nodes, void *edges, size_t count, int mode),
           (stream, graph, nodes, edges, count, mode)) {
    if (OPTAP_FORWARD(stream, graph, nodes, edges, count, mode) == 0) note_capture();
}

/* A capture that was spoilt ends too, with an error. */
HIP_HOOK(hipStreamEndCapture, (void *stream, void **graph), (stream, graph)) {
    int status = OPTAP_FORWARD(stream, graph);
    bool has_ended = status == 0 || status == HIP_ERROR_CAPTURE_INVALIDATED || status == HIP_ERROR_CAPTURE_UNJOINED;
    if (has_ended && hip_any_capture_is_open()) __atomic_sub_fetch(&open_captures, 1, __ATOMIC_RELAXED);
}
