/* Turns what HIP's tracer callback reports into rows, joined to the host calls that caused them. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "../clock.h"
#include "background.h"
#include "tracer.h"

#ifndef CLOCK_BOOTTIME /* before glibc 2.14 */
#define CLOCK_BOOTTIME 7
#endif

#define OPEN_CALLS (1u << 16) /* a call this many behind the newest is given up, and counted as dropped */
#define MAX_NODES 512
#define MAX_DEVICES 64
#define QUIET_NS 100000000     /* HIP reports from a thread of its own, a little after a wait has returned */
#define GRAPH_GAP_NS 2000000   /* only a call's first task is awaited, and the others follow within this */
#define MAX_WAIT_NS 1000000000 /* other threads may go on giving work */
#define DEVICE_WAIT_NS 5000000000

/* All under tables_lock. The two kinds of id are counted apart, so each has a table. */
static struct open_call {
    uint64_t id;
    uint32_t generation;
    bool awaited, unwanted;
    struct hip_cause cause;
} calls[2][OPEN_CALLS];
static optap_device device_of_node[MAX_NODES];
static struct optap_clock device_clock;

static struct {
    uint32_t generation;
    uint64_t calls, devices; /* a count, and a bit for each device that was given work */
    int64_t last_report_ns;
} owed;

static __thread struct {
    uint64_t id;
    bool claimed;
} this_call;

static struct open_call *place_of(uint64_t id) { return &calls[!!(id & OUR_ID)][id % OPEN_CALLS]; }

static bool anything_is_owed(void) {
    HOLD(tables_lock);
    return owed.calls && owed.generation == optap_generation();
}

static int64_t ns_since_report(void) { return optap_now() - __atomic_load_n(&owed.last_report_ns, __ATOMIC_RELAXED); }

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL); }

static void wait_for_reports(void) {
    for (int64_t start_ns = optap_now(); optap_now() - start_ns < MAX_WAIT_NS;) {
        bool is_late = optap_now() - start_ns > QUIET_NS && ns_since_report() > QUIET_NS;
        if (anything_is_owed() ? is_late : ns_since_report() > GRAPH_GAP_NS) return;
        nap();
    }
}

/* HIP waits for the device too as a program ends, but later, when it is being taken down. */
static void wait_at_exit(void) { atexit(hip_tracer_flush); }

/* Returns whether the call was still awaited. */
static bool settle(struct open_call *call) {
    bool awaited = call->awaited && call->generation == optap_generation();
    call->awaited = false;
    if (awaited) owed.calls--, optap_await(-1);
    return awaited;
}

static void claim(const struct hip_work *work) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, wait_at_exit);
    /* The records of a launch on several devices do not say which kernel ran where, so its hook records it. */
    struct open_call call = {.id = this_call.id, .generation = optap_generation(), .unwanted = work->is_one_of_several};
    call.awaited = !call.unwanted;
    if (call.awaited) call.cause = hip_claim_work();
    this_call.claimed = true;
    HOLD(tables_lock);
    if (settle(place_of(call.id))) optap_count_dropped(1);
    *place_of(call.id) = call;
    if (!call.awaited) return;
    if (owed.generation != call.generation) owed.generation = call.generation, owed.calls = owed.devices = 0;
    owed.calls++;
    owed.devices |= 1ull << (call.cause.device - HIP_DEVICE(0)) % MAX_DEVICES;
    optap_await(1);
}

void hip_tracer_call_began(uint64_t id) {
    this_call.id = id;
    this_call.claimed = false;
}

void hip_tracer_call_ended(bool succeeded) {
    if (this_call.claimed && !succeeded) {
        HOLD(tables_lock);
        if (place_of(this_call.id)->id == this_call.id) settle(place_of(this_call.id));
    }
    hip_tracer_call_began(0);
}

/* HIP also asks about dispatches when it finishes earlier tasks, as it may within a copy. */
static bool makes_task(const struct hip_work *work, uint32_t operation) {
    bool is_graph = !work->is_transfer && !work->stub && !work->function;
    return is_graph || work->is_transfer == (operation == TRACER_COPY);
}

bool hip_tracer_wants(uint32_t operation) {
    const struct hip_work *work = hip_current_work();
    if (work && this_call.id && !this_call.claimed && makes_task(work, operation)) claim(work);
    if (work || optap_recording()) return true;
    /* In a pause HIP times nothing more. But it reports what it has timed only while dispatches are wanted. */
    return operation == TRACER_DISPATCH && (anything_is_owed() || ns_since_report() < QUIET_NS);
}

/* The runtime's clock is CLOCK_BOOTTIME, which gains on ours whenever the machine sleeps. */
static struct hip_times times_of(const struct tracer_task *task) {
    struct timespec now;
    int64_t before_ns = optap_now();
    clock_gettime(CLOCK_BOOTTIME, &now);
    int64_t after_ns = optap_now();
    HOLD(tables_lock);
    optap_clock_observe(&device_clock, before_ns, now.tv_sec * 1000000000ull + now.tv_nsec, after_ns);
    return (struct hip_times){task->start_ns ? optap_clock_to_host(&device_clock, task->start_ns) : 0,
                              (int64_t)(task->end_ns - task->start_ns), OPTAP_TIMING_DEVICE};
}

/* False for a task that is to have no row. One call may have many tasks. */
static bool find_cause(const struct tracer_task *task, struct hip_cause *cause) {
    HOLD(tables_lock);
    struct open_call *call = place_of(task->call_id);
    optap_device *device = &device_of_node[(uint32_t)task->node % MAX_NODES];
    if (!task->call_id || call->id != task->call_id) {
        *cause = HIP_UNKNOWN_CAUSE;
        if (*device && optap_device_declared(*device)) cause->device = *device;
        return !(task->call_id & OUR_ID);
    }
    if (call->unwanted || call->generation != optap_generation()) return false;
    __atomic_store_n(&owed.last_report_ns, optap_now(), __ATOMIC_RELAXED);
    settle(call);
    *cause = call->cause;
    if (task->operation == TRACER_DISPATCH) *device = cause->device;
    return true;
}

static enum optap_direction direction_of(uint32_t kind, const struct hip_cause *cause) {
    if (kind == TRACER_FILL) return OPTAP_DIRECTION_FILL;
    if (cause->is_transfer && cause->direction != OPTAP_DIRECTION_UNKNOWN) return cause->direction;
    if (kind == TRACER_READ || kind == TRACER_READ_RECT) return OPTAP_DIRECTION_DEVICE_TO_HOST;
    if (kind == TRACER_WRITE || kind == TRACER_WRITE_RECT) return OPTAP_DIRECTION_HOST_TO_DEVICE;
    return OPTAP_DIRECTION_UNKNOWN;
}

void hip_tracer_read(const struct tracer_task *task) {
    struct hip_cause cause;
    if (!find_cause(task, &cause)) return;
    if (task->operation == TRACER_DISPATCH) {
        hip_record_kernel(&cause, times_of(task), hip_name_of_symbol(task->kernel), cause.grid, cause.block);
    } else {
        cause.direction = (uint8_t)direction_of(task->kind, &cause);
        if (task->bytes || !cause.is_transfer) cause.bytes = task->bytes ? (int64_t)task->bytes : -1;
        hip_record_transfer(&cause, times_of(task));
    }
}

static bool waiter_is_busy;

static void *wait_for_devices(void *unused) {
    optap_begin_own_calls();
    int (*wait)(void) = OPTAP_ORIGINAL(int, hipDeviceSynchronize, (void));
    uint64_t devices = __atomic_load_n(&owed.devices, __ATOMIC_RELAXED);
    /* Waiting would spoil a capture. */
    for (int ordinal = 0; ordinal < MAX_DEVICES && !hip_any_capture_is_open(); ordinal++)
        if (devices >> ordinal & 1 && OPTAP_CALL_ORIGINAL(hipSetDevice, (int), ordinal) == 0) wait();
    __atomic_store_n(&waiter_is_busy, false, __ATOMIC_RELEASE);
    return NULL;
}

/* HIP reports a stream's tasks only when something waits for them. A thread of our own does that, since the
 * program's threads keep their current device and last error, and must be able to leave a device that has hung. */
void hip_tracer_flush(void) {
    if (mutexes_held || hip_current_work()) return; /* a signal handler has called exit from inside a hook */
    if (anything_is_owed() && !__atomic_exchange_n(&waiter_is_busy, true, __ATOMIC_ACQ_REL)) {
        if (!optap_start_thread(wait_for_devices)) __atomic_store_n(&waiter_is_busy, false, __ATOMIC_RELEASE);
        int64_t deadline_ns = optap_now() + DEVICE_WAIT_NS;
        while (__atomic_load_n(&waiter_is_busy, __ATOMIC_ACQUIRE) && optap_now() < deadline_ns) nap();
    }
    wait_for_reports();
}
