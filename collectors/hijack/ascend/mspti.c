/* Holds msPTI for as long as it reports and the program has no use for it. It serves one subscriber, and while it
 * has one, CANN's own profiler gets no task records. */
#define _GNU_SOURCE
#include "mspti.h"

#include <signal.h>

#define SILENCE_NS 2000000000
#define ERROR_HAS_SUBSCRIBER 2
#define INIT_WITHOUT_PROFILING 0xFF /* what aclInit gives MsprofInit when nothing asks for a profile */

static enum { UNTRIED, RUNNING, OFF } phase;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* held across each call that starts, flushes or stops */
static void *subscriber;
static bool reading; /* from the start until the end of stopping */
static bool has_collectives, inherited;

bool mspti_running(void) { return __atomic_load_n(&phase, __ATOMIC_ACQUIRE) == RUNNING; }
bool mspti_has_collectives(void) { return has_collectives; }

static int enable(int kind) { return OPTAP_CALL_ORIGINAL(msptiActivityEnable, (int), kind); }
static void disable(int kind) { OPTAP_CALL_ORIGINAL(msptiActivityDisable, (int), kind); }
static void flush(void) { OPTAP_CALL_ORIGINAL(msptiActivityFlushAll, (uint32_t), 1); }

/* ---- Stopping ---- */

static void unsubscribe(void) {
    disable(KIND_KERNEL);
    disable(KIND_COMMUNICATION);
    disable(KIND_CORRELATION);
    flush();
    OPTAP_CALL_ORIGINAL(msptiUnsubscribe, (void *), subscriber);
    __atomic_store_n(&reading, false, __ATOMIC_RELEASE);
}

/* With the lock held. Returns whether it was running. */
static bool stop(bool exiting) {
    if (__atomic_exchange_n(&phase, OFF, __ATOMIC_ACQ_REL) != RUNNING) return false;
    unsubscribe();
    close_launch_table(exiting);
    return true;
}

void stop_mspti_at_exit(void) {
    HOLD(lock);
    stop(true);
}

/* A forked child lacks msPTI's threads, and its destructors would wait for them. */
static bool before_destructor(void) {
    if (inherited) return false;
    if (!mspti_running() || mutexes_held) return true;
    if (optap_attached()) optap_ascend_flush();
    optap_begin_own_calls();
    stop_mspti_at_exit();
    optap_end_own_calls();
    return true;
}

/* ---- Collecting, with the lock held ---- */

/* A flush takes only what msPTI has read. Nothing but disabling a kind makes the driver hand over the rest. */
static void empty_driver(void) {
    disable(KIND_KERNEL);
    enable(KIND_KERNEL);
    flush();
}

static void stop_if_silent(int64_t patience_ns) {
    if (!is_silent(patience_ns)) return;
    stop(false);
    optap_warn("msPTI did not report Ascend kernels that had run, so they are timed by events; "
               "OPTAP_ASCEND_TIMING=event does so from the start");
}

bool flush_mspti(void) {
    if (!mspti_running()) return false;
    HOLD(lock);
    if (phase != RUNNING) return false;
    flush();
    if (is_silent(SILENCE_NS)) {
        empty_driver();
        stop_if_silent(SILENCE_NS);
    }
    return count_owed() || graph_kernels_may_come();
}

static uint64_t flush_and_count(const void *unused) { return flush_mspti() && mspti_running() ? count_owed() : 0; }

void await_mspti(void) {
    if (!mspti_running()) return;
    wait_for_device(flush_and_count, NULL);
    HOLD(lock);
    if (phase != RUNNING || !(count_owed() || graph_kernels_may_come())) return;
    empty_driver();
    stop_if_silent(0);
    deliver_finished();
}

/* ---- Starting ---- */

static void ignore_callback(void *data, int domain, uint32_t id, const void *call) {}

/* Only subscribing starts the threads that read the driver. Enabling a kind succeeds without it. */
static int subscribe(void) {
    int status = OPTAP_CALL_ORIGINAL(msptiSubscribe, (void **, void *, void *), &subscriber, ignore_callback, NULL);
    if (status) return status;
    __atomic_store_n(&reading, true, __ATOMIC_RELEASE);
    status = OPTAP_CALL_ORIGINAL(msptiActivityRegisterCallbacks, (void *, void *), give_buffer, take_buffer);
    if (status || (status = enable(KIND_CORRELATION)) || (status = enable(KIND_KERNEL))) unsubscribe();
    else has_collectives = enable(KIND_COMMUNICATION) == 0;
    return status;
}

/* msprof says what to collect in the first, and that it may start later in the second. */
static bool runs_under_msprof(void) {
    const char *mode = getenv("PROFILING_MODE") ?: "";
    return *(getenv("PROFILER_SAMPLECONFIG") ?: "") || (*mode && strcmp(mode, "false") != 0);
}

static void say_who_has_it(const char *profiler) {
    optap_warn("optap has left msPTI to the program's own profiler (%s), and times Ascend kernels by events", profiler);
}

static bool begin(void) {
    bool (*is_enabled)(int) = OPTAP_ORIGINAL(bool, msptiActivityIsEnabled, (int));
    if (!open_launch_table()) return false;
    guard_mspti_destructors(before_destructor);
    sigset_t all, programs; /* its threads must not take the program's signals */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &programs);
    int status = is_enabled && is_enabled(KIND_KERNEL) ? ERROR_HAS_SUBSCRIBER : subscribe();
    pthread_sigmask(SIG_SETMASK, &programs, NULL);
    if (status == ERROR_HAS_SUBSCRIBER) say_who_has_it("msptiSubscribe");
    else if (status) optap_warn("msPTI could not be started (error %d), so Ascend kernels are timed by events", status);
    return status == 0;
}

void start_mspti(void) {
    if (__atomic_load_n(&phase, __ATOMIC_ACQUIRE) != UNTRIED) return;
    bool wanted = optap_attached() && timing_allowed(OPTAP_TIMING_DEVICE) && !runtime_is_simulated();
    if (wanted && runs_under_msprof()) say_who_has_it("msprof");
    /* Not under the lock: a constructor that holds the loader's may want it. */
    wanted = wanted && !runs_under_msprof() && load_mspti();
    HOLD(lock);
    if (phase == UNTRIED) __atomic_store_n(&phase, wanted && begin() ? RUNNING : OFF, __ATOMIC_RELEASE);
}

/* ---- Giving way ---- */

/* Returns whether it was running. */
static bool leave(void) {
    if (mspti_running()) {
        doubt_later_launches();
        optap_ascend_flush();
    }
    HOLD(lock);
    return stop(false);
}

/* msPTI reads each device on a thread of its own, into tables that have no lock. */
void keep_mspti_to_one_device(void) {
    static optap_device only;
    if (!__atomic_load_n(&reading, __ATOMIC_ACQUIRE)) return;
    optap_device device = this_device(), first = __atomic_load_n(&only, __ATOMIC_RELAXED);
    if (!first && __atomic_compare_exchange_n(&only, &first, device, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return;
    if (first != device && leave())
        optap_warn("msPTI can crash a process that uses several Ascend devices, so kernels are timed by events");
}

static void give_way(const struct optap_call *call) {
    if (mutexes_held) return; /* the call is msPTI's own, made for us */
    if (leave()) say_who_has_it(call->name);
}

/* For hooks that came too late to see whether CANN's profiler was started. */
OPTAP_EXPORT void optap_ascend_forgo_mspti(void) { leave(); }

/* torch_npu's profiler begins with aclprofInit, and the graph engine's with ProfAclInit. */
OPTAP_HOOK_FAMILY(own_profiler,
                  "msptiSubscribe msptiActivityRegisterCallbacks msptiActivityEnable aclprofInit aclprofWarmup "
                  "aclprofStart aclprofModelSubscribe ProfAclInit ProfAclSubscribe ProfOpSubscribe MsprofStart",
                  OPTAP_UNREPORTED | OPTAP_EVEN_NESTED, (word a, word b, word c, word d), (a, b, c, d)) {
    give_way(call);
}

/* A profile that acl.json or the graph engine's options ask for. */
OPTAP_HOOK_FAMILY(configured_profiler, "MsprofInit", OPTAP_UNREPORTED | OPTAP_EVEN_NESTED,
                  (uint32_t source, word a, word b), (source, a, b)) {
    if (source != INIT_WITHOUT_PROFILING) give_way(call);
}

/* Its threads are gone, so a child uses events. */
static void reset_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    inherited = subscriber != NULL;
    reading = false;
    if (phase == RUNNING) phase = OFF;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, reset_in_child); }
