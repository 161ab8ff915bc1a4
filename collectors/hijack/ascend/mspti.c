/* Holds msPTI for as long as it reports and the program has no use for it. It serves one subscriber, and while it
 * has one, CANN's own profiler gets no task records. */
#define _GNU_SOURCE
#include "mspti.h"

#include <signal.h>

#define BUFFER_BYTES (4 << 20)
#define ERROR_HAS_SUBSCRIBER 2
#define INIT_WITHOUT_PROFILING 0xFF /* what aclInit gives MsprofInit when nothing asks for a profile */

static bool inherited;

/* ---- What msPTI calls ---- */

static void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(BUFFER_BYTES);
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void take_buffer(uint8_t *buffer, size_t bytes, size_t used) {
    read_records(buffer, used);
    free(buffer);
    /* Outside our flushes this is a thread that msPTI made for one full buffer. Only a flush joins it, and a long
     * pause would use up the process's threads. */
    if (!mutexes_held) wake_poller();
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

static void ignore_callback(void *data, int domain, uint32_t id, const void *call) {}

/* ---- Starting ---- */

/* Only subscribing starts the threads that read the driver. Enabling a kind succeeds without it. */
static int subscribe(void) {
    int status =
        OPTAP_CALL_ORIGINAL(msptiSubscribe, (void **, void *, void *), &mspti.subscriber, ignore_callback, NULL);
    if (status) return status;
    __atomic_store_n(&mspti.reading, true, __ATOMIC_RELEASE);
    status = OPTAP_CALL_ORIGINAL(msptiActivityRegisterCallbacks, (void *, void *), give_buffer, take_buffer);
    if (status || (status = enable_activity(KIND_CORRELATION)) || (status = enable_activity(KIND_KERNEL)))
        unsubscribe_mspti();
    else
        mspti_has_collectives = enable_activity(KIND_COMMUNICATION) == 0;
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
    if (__atomic_load_n(&mspti.phase, __ATOMIC_ACQUIRE) != UNTRIED) return;
    bool wanted = optap_attached() && timing_allowed(OPTAP_TIMING_DEVICE) && !runtime_is_simulated();
    if (wanted && runs_under_msprof()) say_who_has_it("msprof");
    /* Not under the lock: a constructor that holds the loader's may want it. */
    wanted = wanted && !runs_under_msprof() && load_mspti();
    HOLD(mspti_lock);
    if (mspti.phase == UNTRIED) __atomic_store_n(&mspti.phase, wanted && begin() ? RUNNING : OFF, __ATOMIC_RELEASE);
}

/* ---- Giving way ---- */

/* Returns whether it was running. */
static bool leave(void) {
    if (mspti_running()) {
        doubt_later_launches();
        optap_ascend_flush();
    }
    HOLD(mspti_lock);
    return stop_mspti(false);
}

/* msPTI reads each device on a thread of its own, into tables that have no lock. */
void keep_mspti_to_one_device(void) {
    static optap_device only;
    if (!__atomic_load_n(&mspti.reading, __ATOMIC_ACQUIRE)) return;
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
    mspti_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    inherited = mspti.subscriber != NULL;
    mspti.reading = false;
    if (mspti.phase == RUNNING) mspti.phase = OFF;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, reset_in_child); }
