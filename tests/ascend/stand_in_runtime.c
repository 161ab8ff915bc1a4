/* A stand-in for CANN's libruntime.so with four devices, which the hooks cannot tell from a real one.
 * A kernel takes one microsecond per block, on a clock of its own. Settings are STAND_IN_* variables. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "stand_in.h"

#define CLOCK_AHEAD_NS 86400000000000
#define HOLD int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

struct stream {
    int32_t id, capturing, updating;
    int64_t idle_at;
};

struct event {
    int64_t reached_at;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stream default_stream;
static char contexts[4];
static __thread int current = -1;
static int streams, events, most_events, captured_events;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static struct stream *stream_of(void *handle) { return handle ? handle : &default_stream; }
static int64_t next_start(struct stream *stream) { return stream->idle_at > now() ? stream->idle_at : now(); }

int stand_in_most_events(void) { return most_events; }
int stand_in_live_events(void) { return events; }
int stand_in_captured_events(void) { return captured_events; }

int rtGetSocVersion(char *name, uint32_t room) {
    snprintf(name, room, "%s", getenv("STAND_IN_SOC") ?: "Ascend910B1");
    return 0;
}

int rtSetDevice(int32_t device) {
    if (getenv("STAND_IN_LOG")) printf("set %d;", device);
    if (device < 0 || device > 3) return errno = ENODEV, 107001;
    current = device;
    return 0;
}

int aclrtSetDevice(int32_t device) { return rtSetDevice(device); }

int rtDeviceSetLimit(int32_t device, int limit, uint32_t value) {
    printf("limit %d %d %#x;", device, limit, value);
    return device > 3 ? 107001 : 0;
}

int rtGetDevice(int32_t *device) { return current < 0 ? 107002 : (*device = current, 0); }
int rtDeviceReset(int32_t device) { return 0; }
int rtCtxGetCurrent(void **context) { return current < 0 ? 107002 : (*context = &contexts[current], 0); }
int rtCtxSetCurrent(void *context) { return current = (int)((char *)context - contexts), 0; }

int rtMalloc(void **memory, uint64_t bytes, uint32_t type, uint16_t module) { return *memory = malloc(bytes), 0; }
int rtFree(void *memory) { return free(memory), 0; }
int rtMemcpy(void *to, uint64_t room, const void *from, uint64_t bytes, int kind) { return memcpy(to, from, bytes), 0; }

int rtMemcpyAsync(void *to, uint64_t room, const void *from, uint64_t bytes, int kind, void *handle) {
    HOLD;
    stream_of(handle)->idle_at = next_start(stream_of(handle)) + (int64_t)bytes;
    return memcpy(to, from, bytes), 0;
}

int rtStreamCreate(void **handle, int32_t priority) {
    HOLD;
    struct stream *stream = *handle = calloc(1, sizeof *stream);
    stream->id = ++streams;
    return 0;
}

int rtGetStreamId(void *handle, int32_t *id) { return *id = stream_of(handle)->id, 0; }
int rtStreamBeginCapture(void *handle, int mode) { return stream_of(handle)->capturing = 1, 0; }
int rtStreamEndCapture(void *handle, void **graph) { return stream_of(*graph = handle)->capturing = 0, 0; }
int rtStreamGetCaptureInfo(void *handle, int *status, void **graph) {
    return *status = stream_of(handle)->capturing, 0;
}

int aclmdlRICaptureTaskUpdateBegin(void *handle, void *tasks) {
    return tasks ? stream_of(handle)->updating = 1, 0 : 107000;
}

int aclmdlRICaptureTaskUpdateEnd(void *handle) { return stream_of(handle)->updating = 0, 0; }

int rtStreamSynchronize(void *handle) {
    int64_t idle_at = stream_of(handle)->idle_at;
    struct timespec wake = {idle_at / 1000000000, idle_at % 1000000000};
    return clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL);
}

#ifndef WITHOUT_EVENTS
int rtEventCreateWithFlag(void **event, uint32_t flags) {
    HOLD;
    if (events == (strstr(getenv("STAND_IN_SOC") ?: "", "310P") ? 1023 : 65536)) return 207007;
    if (++events > most_events) most_events = events;
    return *event = calloc(1, sizeof(struct event)), 0;
}

int rtEventDestroy(void *event) {
    HOLD;
    return events--, free(event), 0;
}

int rtEventRecord(void *event, void *handle) {
    HOLD;
    captured_events += stream_of(handle)->capturing + stream_of(handle)->updating;
    if (stream_of(handle)->updating) return 207000;
    return ((struct event *)event)->reached_at = next_start(stream_of(handle)), 0;
}

int rtEventQueryStatus(void *event, int *complete) {
    return *complete = ((struct event *)event)->reached_at <= now(), 0;
}

int rtEventElapsedTime(float *ms, void *start, void *end) {
    return *ms = (float)(((struct event *)end)->reached_at - ((struct event *)start)->reached_at) / 1e6f, 0;
}

int rtEventGetTimeStamp(uint64_t *us, void *event) {
    return *us = (uint64_t)(((struct event *)event)->reached_at + CLOCK_AHEAD_NS) / 1000, 0;
}
#endif

int rtDevBinaryRegister(const void *image, void **binary) { return *binary = malloc(1), 0; }
int rtFunctionRegister(void *binary, const void *stub, const char *name, const void *info, uint32_t mode) { return 0; }

/* Returns whether it runs, and is not only put in a graph. */
static bool enqueue(struct task *task, struct stream *stream) {
    if (stream->capturing || stream->updating) return false;
    HOLD;
    task->device = current, task->stream = stream->id, task->start_ns = next_start(stream);
    stream->idle_at = task->start_ns + (int64_t)task->blocks * 1000;
    return true;
}

int stand_in_run(struct task *task, void *handle) {
    if (!task->blocks) return 107000;
    if (enqueue(task, stream_of(handle))) stand_in_report(task);
    return 0;
}

int stand_in_stall(void *handle, uint32_t us) { return !enqueue(&(struct task){.blocks = us}, stream_of(handle)); }

/* A stub is its kernel's name. Its arguments, if it has one byte of them, are a function to call first. */
int rtKernelLaunch(const void *stub, uint32_t blocks, void *args, uint32_t bytes, void *l2, void *handle) {
    if (bytes == 1) ((void (*)(void))args)();
    return stand_in_run(&(struct task){stub, .blocks = blocks}, handle);
}

/* Every graph has two kernels. */
int rtModelExecute(void *graph, void *handle, uint32_t flags) {
    return stand_in_run(&(struct task){"first_in_graph", 300, .replayed = true}, handle)
               ?: stand_in_run(&(struct task){"second_in_graph", 400, .replayed = true}, handle);
}

/* A DSA task is no kernel to msPTI, and takes a millisecond. */
static int draw(void *handle) {
    if (strstr(getenv("STAND_IN_SOC") ?: "", "310P")) return 207000;
    return enqueue(&(struct task){.blocks = 1000}, stream_of(handle)), 0;
}

/* CANN's call from here to rtStarsTaskLaunch stays inside the library. */
int rtGeneralCtrl(uintptr_t *values, uint32_t count, uint32_t type) {
    return type == 6 || type == 11 ? draw((void *)values[2]) : 0;
}

/* AscendCL overwrites the dtype in its caller's description. */
int aclrtRandomNumAsync(uint32_t *description, void *handle, void *reserved) { return *description = 2, draw(handle); }

/* These two take structures by value and on the stack, and say whether each argument arrived. */
int aclrtLaunchSIMTKernelWithHostArgs(void *function, dim3 grid, dim3 block, size_t buffer, void *stream, void *config,
                                      void *args, size_t bytes, void *placeholders, size_t count) {
    if (grid.z != 3 || block.z != 6 || buffer != 7 || bytes != 8 || count != 9) return 107000;
    return stand_in_run(&(struct task){"simt", .blocks = 5}, stream);
}

int aclrtMemcpyBatchAsync(void **to, size_t *rooms, void **from, size_t *sizes, size_t count, void *attributes,
                          size_t *indexes, size_t attribute_count, size_t *failed, void *stream) {
    for (size_t i = 0; i < count; i++) rtMemcpyAsync(to[i], rooms[i], from[i], sizes[i], 1, stream);
    return *failed = SIZE_MAX, 0;
}
