/* Times kernels by msPTI, CANN's activity library. While it runs, its records are the only kernel rows, and
 * a launch adds only what msPTI cannot know: the op, the call and the block count. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../clock.h"
#include "background.h"
#include "tasks.h"

#define BUFFER_BYTES (4 << 20)
#define MAX_LAUNCHES 65536 /* outstanding; an older one's kernel still comes, without its op */
#define MAX_CORRELATIONS (4 * MAX_LAUNCHES)
#define MAX_DEVICES 64
#define TURN_WAIT_NS 5000000
#define SILENCE_NS 5000000000

enum { KIND_KERNEL = 2, KIND_CORRELATION = 8 };
#define OUR_CORRELATIONS 4 /* the last custom kind, which a program is least likely to use */

struct __attribute__((packed)) kernel_activity {
    uint32_t kind;
    uint64_t start, end; /* CLOCK_REALTIME */
    uint32_t device, stream;
    uint64_t correlation;
    const char *type, *name;
};

struct __attribute__((packed)) correlation_activity {
    uint32_t kind, external_kind;
    uint64_t external_id, correlation;
};

struct launch {
    uint64_t id;
    bool owed;
    bool overlapped; /* another thread launched meanwhile, so its kernel may carry this id too */
    struct task task;
};

static enum { UNTRIED, RUNNING, OFF } phase;
static pthread_mutex_t phase_lock = PTHREAD_MUTEX_INITIALIZER;

/* msPTI has one stack of correlation ids for all threads, so launches take turns. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest; never held across a call to msPTI */
static pthread_cond_t launch_ended = PTHREAD_COND_INITIALIZER;
static struct launch *launches;
static struct correlation_activity *correlations;
static uint64_t last_id, id_in_flight, arrived, owed;
static uint64_t owed_without_launch;
static uint32_t owed_generation;
static int64_t graph_launched_ns;
static optap_device devices[MAX_DEVICES]; /* by msPTI's number, which ASCEND_RT_VISIBLE_DEVICES does not change */
static struct optap_clock wall_clock;

static int64_t wall_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

bool mspti_running(void) { return __atomic_load_n(&phase, __ATOMIC_ACQUIRE) == RUNNING; }

/* ---- Records ---- */

static enum optap_engine engine_of_type(const char *type) {
    if (!type || !*type) return OPTAP_ENGINE_UNKNOWN;
    return strstr(type, "MIX")      ? OPTAP_ENGINE_MIXED
           : strstr(type, "AIVEC")  ? OPTAP_ENGINE_AI_VECTOR
           : strstr(type, "AICPU")  ? OPTAP_ENGINE_AI_CPU
           : strstr(type, "AICORE") ? OPTAP_ENGINE_AI_CORE
                                    : OPTAP_ENGINE_UNKNOWN;
}

/* What an earlier session was owed, it has counted. */
static void forget_old_debts(void) {
    if (owed_generation == optap_generation()) return;
    owed_generation = optap_generation();
    owed = owed_without_launch = 0;
    for (size_t i = 0; i < MAX_LAUNCHES; i++) launches[i].owed = false;
}

static void take_kernel(const struct kernel_activity *activity) {
    const struct correlation_activity *link = &correlations[activity->correlation % MAX_CORRELATIONS];
    uint64_t id = link->correlation == activity->correlation ? link->external_id : 0;
    struct launch *launch = id && launches[id % MAX_LAUNCHES].id == id ? &launches[id % MAX_LAUNCHES] : NULL;
    if (launch && launch->task.generation != owed_generation) return;
    if (launch && launch->overlapped && launch->task.work.kernel.stream != activity->stream) launch = NULL;

    optap_device *known = &devices[activity->device % MAX_DEVICES];
    if (launch) *known = launch->task.work.kernel.device;
    struct optap_kernel_record kernel = {.origin = OPTAP_NO_ORIGIN, .stream = activity->stream};
    if (launch) kernel = launch->task.work.kernel;
    kernel.device = *known ? *known : OPTAP_DEVICE(OPTAP_RUNTIME_ASCEND, activity->device);
    if (activity->name && *activity->name) kernel.name = optap_intern_string(activity->name);
    else if (!launch) kernel.name = optap_intern_string(OPTAP_UNNAMED_KERNEL);
    if (engine_of_type(activity->type)) kernel.engine = engine_of_type(activity->type);
    kernel.timing = OPTAP_TIMING_DEVICE;
    kernel.start_ns = activity->start ? optap_clock_to_host(&wall_clock, activity->start) : 0;
    kernel.duration_ns = (int64_t)(activity->end - activity->start);
    optap_record_kernel(&kernel);

    arrived++;
    if (launch ? !launch->owed : !owed_without_launch) return;
    if (launch) launch->owed = false;
    else owed_without_launch--;
    owed--;
    optap_await(-1);
}

static void take_activity(const void *activity) {
    HOLD(lock);
    forget_old_debts();
    const struct correlation_activity *link = activity;
    if (link->kind == KIND_CORRELATION && link->external_kind == OUR_CORRELATIONS)
        correlations[link->correlation % MAX_CORRELATIONS] = *link;
    if (link->kind != KIND_KERNEL) return;
    /* A quick kernel can be reported before its launch has returned. */
    const struct kernel_activity *kernel = activity;
    link = &correlations[kernel->correlation % MAX_CORRELATIONS];
    struct timespec deadline = optap_deadline_in(TURN_WAIT_NS);
    while (id_in_flight && link->correlation == kernel->correlation && link->external_id == id_in_flight &&
           pthread_cond_timedwait(&launch_ended, &lock, &deadline) == 0) {}
    take_kernel(kernel);
}

static void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(BUFFER_BYTES);
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void take_buffer(uint8_t *buffer, size_t bytes, size_t used) {
    {
        HOLD(lock);
        int64_t before_ns = optap_now(), wall = wall_ns();
        optap_clock_observe(&wall_clock, before_ns, (uint64_t)wall, optap_now());
    }
    void *activity;
    /* Always to the end, which is what rewinds msPTI's cursor. */
    while (OPTAP_CALL_ORIGINAL(msptiActivityGetNextRecord, (uint8_t *, size_t, void **), buffer, used, &activity) == 0)
        take_activity(activity);
    free(buffer);
}

/* ---- Launches ---- */

/* The turn's holder may be stuck on a full queue, and is waited for only briefly and once. */
static bool take_turn(void) {
    {
        HOLD(lock);
        if (id_in_flight && launches[id_in_flight % MAX_LAUNCHES].overlapped) return false;
    }
    struct timespec deadline = optap_deadline_in(TURN_WAIT_NS);
    return pthread_mutex_timedlock(&turn, &deadline) == 0;
}

void begin_mspti(struct task *task) {
    bool has_turn = take_turn();
    {
        HOLD(lock);
        forget_old_debts();
        if (!has_turn) {
            if (id_in_flight) launches[id_in_flight % MAX_LAUNCHES].overlapped = true;
            return;
        }
        task->mspti_id = id_in_flight = ++last_id;
        struct launch *launch = &launches[last_id % MAX_LAUNCHES];
        owed_without_launch += launch->owed;
        *launch = (struct launch){0};
    }
    OPTAP_CALL_ORIGINAL(msptiActivityPushExternalCorrelationId, (int, uint64_t), OUR_CORRELATIONS, task->mspti_id);
}

void end_mspti(struct task *task, bool enqueued) {
    uint64_t id = task->mspti_id, popped;
    if (id) OPTAP_CALL_ORIGINAL(msptiActivityPopExternalCorrelationId, (int, uint64_t *), OUR_CORRELATIONS, &popped);
    bool silent;
    {
        HOLD(lock);
        struct launch *launch = &launches[id % MAX_LAUNCHES], *next = &launches[(id + 1) % MAX_LAUNCHES];
        owed += enqueued;
        if (!id) owed_without_launch += enqueued;
        else if (enqueued) *launch = (struct launch){id, true, launch->overlapped, *task};
        if (id) id_in_flight = 0;
        pthread_cond_broadcast(&launch_ended);
        silent = !arrived && next->owed && optap_now() - enqueued_at(&next->task) > SILENCE_NS;
    }
    if (id) pthread_mutex_unlock(&turn);
    if (silent) stop_mspti();
    else if (enqueued) wake_poller();
}

/* How many kernels a graph has is unknown, so flushing goes on for a while. */
void expect_graph_kernels(void) {
    __atomic_store_n(&graph_launched_ns, optap_now(), __ATOMIC_RELAXED);
    wake_poller();
}

/* ---- Starting and stopping ---- */

static uint64_t flush_and_count(const void *unused) {
    OPTAP_CALL_ORIGINAL(msptiActivityFlushAll, (uint32_t), 1);
    HOLD(lock);
    forget_old_debts();
    return owed;
}

bool flush_mspti(void) {
    if (!mspti_running()) return false;
    return flush_and_count(NULL) || optap_now() - __atomic_load_n(&graph_launched_ns, __ATOMIC_RELAXED) < SILENCE_NS;
}

void await_mspti(void) {
    if (mspti_running()) wait_for_device(flush_and_count, NULL);
}

static void load_library(void) {
    static const char *const folders[] = {"lib64", "tools/mspti/lib64"};
    const char *home = getenv("ASCEND_HOME_PATH");
    bool loaded = dlopen("libmspti.so", RTLD_LAZY);
    for (size_t i = 0; !loaded && home && i < sizeof folders / sizeof *folders; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s/libmspti.so", home, folders[i]);
        loaded = dlopen(path, RTLD_LAZY);
    }
    dlerror(); /* the program must not find our failure there */
}

static bool enable(void) {
    bool (*is_enabled)(int) = OPTAP_ORIGINAL(bool, msptiActivityIsEnabled, (int));
    if (!OPTAP_ORIGINAL(int, msptiActivityEnable, (int)) || (is_enabled && is_enabled(KIND_KERNEL))) return false;
    launches = calloc(MAX_LAUNCHES, sizeof *launches);
    correlations = calloc(MAX_CORRELATIONS, sizeof *correlations);
    if (!launches || !correlations) return false;
    owed_generation = optap_generation();
    int status = OPTAP_CALL_ORIGINAL(msptiActivityRegisterCallbacks, (void *, void *), give_buffer, take_buffer);
    if (status || (status = OPTAP_CALL_ORIGINAL(msptiActivityEnable, (int), KIND_KERNEL))) {
        optap_warn("msPTI could not be started (error %d), so Ascend kernels are timed by events", status);
        return false;
    }
    OPTAP_CALL_ORIGINAL(msptiActivityEnable, (int), KIND_CORRELATION);
    return true;
}

void start_mspti(void) {
    if (__atomic_load_n(&phase, __ATOMIC_ACQUIRE) != UNTRIED) return;
    bool wanted = optap_attached() && timing_allowed(OPTAP_TIMING_DEVICE) && !runtime_is_simulated();
    if (wanted) load_library(); /* not under the lock: a constructor that holds the loader's may want it */
    HOLD(phase_lock);
    if (phase == UNTRIED) __atomic_store_n(&phase, wanted && enable() ? RUNNING : OFF, __ATOMIC_RELEASE);
}

void stop_mspti(void) {
    HOLD(phase_lock);
    if (__atomic_exchange_n(&phase, OFF, __ATOMIC_ACQ_REL) != RUNNING) return;
    OPTAP_CALL_ORIGINAL(msptiActivityDisable, (int), KIND_KERNEL); /* which empties the driver's channels */
    OPTAP_CALL_ORIGINAL(msptiActivityDisable, (int), KIND_CORRELATION);
    if (!flush_and_count(NULL)) return;
    HOLD(lock);
    if (arrived) return; /* some launch may have had its row already, without its id */
    optap_warn("msPTI reported no kernel, so launches have only their enqueue times; another profiler may hold the "
               "device, and OPTAP_ASCEND_TIMING=event does without msPTI");
    for (size_t i = 0; i < MAX_LAUNCHES; i++)
        if (launches[i].owed) deliver_as_enqueued(&launches[i].task);
}

/* msPTI serves one client, and the program's own use of it comes first. */
OPTAP_HOOK_FAMILY(program_takes_over, "msptiActivityRegisterCallbacks", OPTAP_UNREPORTED, (word a, word b), (a, b)) {
    await_mspti();
    stop_mspti();
}

/* Its threads are gone, so a child uses events. */
static void reset_in_child(void) {
    phase_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (phase == RUNNING) phase = OFF;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, reset_in_child); }
