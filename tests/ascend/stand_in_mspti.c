/* A stand-in for libmspti.so, after the source of Ascend/mspti at a389160:
 *   - it has one subscriber, and reads no task without one, though enabling a kind succeeds;
 *   - a subscriber takes the runtime's task reports from CANN's own profiler;
 *   - all threads share one stack of correlation ids, and a replayed kernel gets none;
 *   - a collective is a record of kind 9, and of no other;
 *   - reading a buffer needs a static object, which is made at first use and destroyed at exit;
 *   - a full buffer is handed over on a new thread, which only a flush joins;
 *   - its readers of two devices corrupt each other's tables;
 *   - its destructors wait for threads that a forked child lacks.
 * With -DEARLY_RELEASE it is 26.0.0-alpha.1, which takes the reports for good as it loads, and reads a device only if
 * its own aclrtSetDevice was called.
 *
 * STAND_IN_REPORTS is how many tasks the driver reports before it falls silent. With STAND_IN_BUFFERED it keeps
 * them until a kind is disabled. STAND_IN_REFUSE is a kind that cannot be enabled. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

#define CAPACITY 100000
#define FULL 60000 /* records, in four fifths of 4 MB */

enum { KERNEL = 2, CORRELATION = 8, COMMUNICATION = 9, KINDS = 13 };

struct __attribute__((packed, aligned(8))) kernel {
    uint32_t kind;
    uint64_t start, end;
    uint32_t device, stream;
    uint64_t correlation;
    const char *type, *name;
};

struct communication {
    uint32_t kind, dtype;
    uint64_t count;
    uint32_t device, stream;
    uint64_t start, end;
    const char *algorithm, *name, *group;
    uint64_t correlation;
};

struct correlation {
    uint32_t kind, external_kind;
    uint64_t external_id, correlation;
};

static const size_t sizes[KINDS] = {
    [KERNEL] = sizeof(struct kernel),
    [CORRELATION] = sizeof(struct correlation),
    [COMMUNICATION] = sizeof(struct communication),
};
_Static_assert(sizeof(struct kernel) == 56 && sizeof(struct communication) == 72, "as in mspti_activity.h");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void (*request)(uint8_t **, size_t *, size_t *);
static void (*complete)(uint8_t *, size_t, size_t);
static struct held {
    uint64_t due;
    union {
        uint32_t kind;
        struct kernel kernel;
        struct communication communication;
        struct correlation correlation;
    };
} held[CAPACITY];
static size_t count;
static struct correlation pushed;
static uint64_t last_correlation, driver_flushed_at;
static bool subscribed, knows_device, enabled[KINDS], statics_destroyed;
static pid_t has_threads;
static int handed_over, unjoined;

static uint64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *hand_over(void *unused);

static void on_task(const struct task *task) {
    if (!subscribed || !knows_device || !enabled[task->group ? COMMUNICATION : KERNEL]) return;
    pthread_mutex_lock(&lock);
    static int only_device = -1;
    if (only_device >= 0 && only_device != task->device) abort(); /* rather than now and then */
    only_device = task->device;
    uint64_t start = task->start_ns + read_clock(CLOCK_REALTIME) - read_clock(CLOCK_MONOTONIC);
    uint64_t end = strcmp(task->name, "backwards") ? start + task->blocks * 1000 : start - 1;
    uint64_t id = pushed.correlation = ++last_correlation;
    uint32_t device = task->device + 4; /* the driver's number for a device need not be the program's */
    if (!getenv("STAND_IN_REPORTS") || id <= strtoull(getenv("STAND_IN_REPORTS"), NULL, 10)) {
        if (pushed.kind && enabled[CORRELATION] && !task->replayed)
            held[count++] = (struct held){.correlation = pushed};
        if (task->group)
            held[count++] = (struct held){end, .communication = {COMMUNICATION, task->dtype, task->blocks, device,
                                                                 task->stream, start, end, "MESH", task->name,
                                                                 task->group, id}};
        else
            held[count++] = (struct held){
                end, .kernel = {KERNEL, start, end, device, task->stream, id, "KERNEL_MIX_AIC", task->name}};
    }
    pthread_t worker;
    if (count == FULL && pthread_create(&worker, NULL, hand_over, NULL) == 0) handed_over++, unjoined++;
    pthread_mutex_unlock(&lock);
}

static void join_threads(void) {
    if (has_threads != getpid()) abort(); /* rather than hang */
}

#ifdef EARLY_RELEASE
__attribute__((constructor)) static void take_reports(void) { MsprofRegisterProfileCallback(on_task); }

int aclrtSetDevice(int32_t device) {
    int status = ((int (*)(int32_t))dlsym(RTLD_NEXT, "aclrtSetDevice"))(device);
    return knows_device |= status == 0, status;
}
#else
bool msptiActivityIsEnabled(int kind) { return enabled[kind]; }
#endif

int msptiSubscribe(void **subscriber, void *callback, void *data) {
    if (subscribed) return 2;
    if (!has_threads) has_threads = getpid(), atexit(join_threads);
#ifndef EARLY_RELEASE
    knows_device = true;
    MsprofRegisterProfileCallback(on_task);
#endif
    return subscribed = true, *subscriber = &subscribed, 0;
}

int msptiUnsubscribe(void *subscriber) {
    if (subscriber != &subscribed) return 1;
#ifndef EARLY_RELEASE
    MsprofRegisterProfileCallback(NULL);
#endif
    return subscribed = false, 0;
}

int msptiActivityRegisterCallbacks(void *on_request, void *on_complete) {
    return request = on_request, complete = on_complete, 0;
}

int msptiActivityEnable(int kind) {
    if (kind == atoi(getenv("STAND_IN_REFUSE") ?: "0")) return 999;
#ifndef EARLY_RELEASE
    if (kind >= 4 && kind <= 7 && !strstr(getenv("LD_PRELOAD") ?: "", "libmspti.so")) return 6;
#endif
    return enabled[kind] = true, 0;
}

int msptiActivityDisable(int kind) {
    if (kind != CORRELATION) driver_flushed_at = read_clock(CLOCK_REALTIME);
    return enabled[kind] = false, 0;
}

int msptiActivityPushExternalCorrelationId(int kind, uint64_t id) {
    pthread_mutex_lock(&lock);
    pushed = (struct correlation){CORRELATION, kind, id, 0};
    return pthread_mutex_unlock(&lock);
}

int msptiActivityPopExternalCorrelationId(int kind, uint64_t *id) {
    pthread_mutex_lock(&lock);
    *id = pushed.external_id;
    pushed.kind = 0;
    return pthread_mutex_unlock(&lock);
}

static void *hand_over(void *unused) {
    uint8_t *buffer = NULL;
    size_t bytes = 0, most, used = 0, kept = 0;
    pthread_mutex_lock(&lock);
    uint64_t read_up_to = getenv("STAND_IN_BUFFERED") ? driver_flushed_at : read_clock(CLOCK_REALTIME);
    for (size_t i = 0; i < count; i++) {
        if (held[i].due <= read_up_to && !buffer) request(&buffer, &bytes, &most);
        if (held[i].due > read_up_to || used + sizeof *held > bytes) {
            held[kept++] = held[i];
            continue;
        }
        memcpy(buffer + used, &held[i].kind, sizes[held[i].kind]);
        used += sizes[held[i].kind];
    }
    count = kept;
    pthread_mutex_unlock(&lock);
    if (buffer) complete(buffer, bytes, used);
    return NULL;
}

int msptiActivityFlushAll(uint32_t flag) {
    __atomic_store_n(&unjoined, 0, __ATOMIC_RELAXED);
    return hand_over(NULL), 0;
}

int stand_in_joined_its_threads(void) { return handed_over && !__atomic_load_n(&unjoined, __ATOMIC_RELAXED); }

static void destroy_statics(void) { statics_destroyed = true; }

int msptiActivityGetNextRecord(uint8_t *buffer, size_t used, void **record) {
    static __thread size_t at;
    static bool has_statics;
    if (at >= used) return at = 0, 3;
    if (!has_statics) has_statics = true, atexit(destroy_statics);
    if (statics_destroyed) return 999;
    *record = buffer + at;
    at += sizes[*(uint32_t *)*record];
    return 0;
}
