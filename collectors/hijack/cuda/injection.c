/* The probe's life: started by the driver or optap.profile(), flushed while it runs, quiet in pauses, and stopped.
 *
 * It starts as CUPTI's only subscriber, even where there can be several: once a process has used the functions for
 * sharing, CUPTI no longer serves a client that does not, as torch.profiler by default. It shares when another asks to. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "background.h"
#include "clients.h"
#include "probe.h"

#define FLUSH_INTERVAL_NS 100000000
#define LONGEST_LINGER_NS 2000000000 /* how long into a pause CUPTI stays on for kernels that were launched before it */

/* Held across flushes, so that none is under way once the probe has stopped. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread bool has_lock; /* which tells the probe's calls to CUPTI from another client's */
static pid_t owner; /* a forked child has the state but not the device, and a flush there can hang */
static bool flusher_running, listening;
static int64_t paused_ns; /* zero while recording */
static uint32_t started_generation;

static _Atomic uint32_t yielded_generation;
static _Atomic int sharers;  /* other subscribers */
static bool has_been_shared; /* ever, in this process */
static bool left_sole_state; /* CUPTI was last used by the probe, alone */
static __thread bool admitting, starts_afterwards;
static __thread int64_t others_cpu_ns; /* as the probe stopped recording in order to share; otherwise zero */

static void lock(void) {
    pthread_mutex_lock(&mutex);
    has_lock = true;
}

static void unlock(void) {
    has_lock = false;
    pthread_mutex_unlock(&mutex);
}

static void flush_for_the_last_time(uint32_t flags) {
    flush_activities(flags);
    if (subscribed) forgive_possible_debts();
}

static void stop_locked(void) {
    if (!subscribed) return;
    disable_activities();
    /* A forced flush would take the unfinished records of other subscribers too. */
    flush_for_the_last_time(sharers ? 0 : FLUSH_FORCED);
    nvidia.cuptiUnsubscribe(nvidia.subscriber);
    subscribed = false;
}

static void finish_locked(void) {
    if (subscribed) wait_for_devices();
    stop_locked();
}

static void follow_switch(bool recording) {
    lock();
    paused_ns = recording ? 0 : optap_now();
    if (subscribed && recording && !listening) {
        enable_activities();
        enable_callbacks();
        listening = true;
    }
    unlock();
}

static void fall_quiet_if_due(void) {
    if (!listening || !paused_ns || (kernels_are_owed() && optap_now() - paused_ns < LONGEST_LINGER_NS)) return;
    if (!try_to_disable_callbacks()) return;
    disable_activities();
    listening = false;
}

/* CUPTI's own timer hands over only full buffers. */
static void *flush_now_and_then(void *unused) {
    pthread_setname_np(pthread_self(), "optap-cuda");
    for (bool running = true; running;) {
        struct timespec deadline = optap_deadline_in(FLUSH_INTERVAL_NS);
        sem_timedwait(&flush_now, &deadline);
        lock();
        if (!optap_attached()) stop_locked(); /* optap is gone: give the program its full speed back */
        if (subscribed) flush_activities(0);
        if (subscribed && listening) limit_buffers();
        if (subscribed) fall_quiet_if_due();
        if (subscribed && !listening) declare_new_devices();
        running = flusher_running = subscribed && !optap_is_last_thread();
        unlock();
    }
    return unused;
}

/* Does not wait for the device: a kernel that never ends must not keep the program from exiting. */
static void flush_at_exit(void) {
    if (owner != getpid()) return;
    lock();
    if (subscribed) flush_for_the_last_time(FLUSH_FORCED);
    subscribed = false;
    unlock();
}

static void say_that_it_yielded(void) {
    optap_warn_unrecorded("CUDA is not recorded from where the program started torch.profiler or another client of "
                          "CUPTI that does not share it");
}

static void start_locked(void) {
    if (subscribed) return;
    if (yielded_generation == optap_generation()) return say_that_it_yielded();
    if (!(subscribed = subscribe_to_cupti(on_callback, has_been_shared))) return;
    if (nvidia.shared && !has_been_shared) sharers = 1; /* it came before the hooks */
    has_been_shared = nvidia.shared;
    left_sole_state = !nvidia.shared;
    listening = false;
    if (owner) forget_origins();
    forget_contexts(); /* they may have been destroyed unseen */
    if (started_generation != optap_generation()) forget_graphs();
    started_generation = optap_generation();
    if (!owner) sem_init(&flush_now, 0, 0);
    if (!owner) atexit(flush_at_exit);
    owner = getpid();
    int result = prepare_activities();
    if (result) {
        optap_warn_unrecorded("CUDA is not recorded: CUPTI answered %s", describe_result(result));
        return stop_locked();
    }
    follow_resources();
    optap_note_loaded(OPTAP_RUNTIME_CUDA);
    if (!flusher_running) flusher_running = optap_start_thread(flush_now_and_then);
}

static bool usable(void) { return !has_lock && (!owner || owner == getpid()); }

/* The driver calls this as it starts, in the library that CUDA_INJECTION64_PATH names. CUPTI may start the driver, so
 * this can come in the middle of the probe's own subscription, or of another's. */
OPTAP_EXPORT int InitializeInjection(void) {
    starts_afterwards |= admitting;
    if (admitting || !usable() || !optap_attached()) return 1;
    int program_errno = errno;
    lock();
    start_locked();
    unlock();
    optap_follow_switch(follow_switch);
    errno = program_errno;
    return 1;
}

/* Waits for the work launched so far, records it, and frees CUPTI for another tool. */
OPTAP_EXPORT void optap_cuda_stop(void) {
    if (!usable()) return;
    lock();
    finish_locked();
    unlock();
}

/* For the rest of the session, since torch.profiler keeps CUPTI once it has had it. */
static void yield_locked(void) {
    yielded_generation = optap_generation();
    if (subscribed) say_that_it_yielded();
    finish_locked();
    restore_default_clock();
}

/* Beside a subscriber that shares, CUPTI refuses such a call with or without the probe. */
void optap_cuda_yield(void) {
    if (!usable() || sharers || yielded_generation == optap_generation()) return;
    lock();
    yield_locked();
    left_sole_state = false;
    unlock();
}

/* For a client that may have a copy of CUPTI linked in, which has no hooks. */
OPTAP_EXPORT void optap_cuda_yield_unless_hooked(void *subscribe) {
    Dl_info library;
    if (!subscribe || !dladdr(subscribe, &library) || !strstr(library.dli_fname, "/liboptap-")) optap_cuda_yield();
}

void optap_cuda_before_subscriber(bool shares) {
    if (!usable() || sharers) return;
    lock();
    admitting = true;
    if (!shares) {
        yield_locked();
    } else if (subscribed && !nvidia.shared) {
        starts_afterwards = true;
        wait_for_devices();
        others_cpu_ns = optap_recording() ? other_launchers_cpu_ns() : 0;
        stop_locked();
        restore_default_clock();
    }
    /* CUPTI serves the functions for sharing only once it has forgotten that the others were used. */
    if (left_sole_state && nvidia.can_share) nvidia.cuptiFinalize();
    left_sole_state = false;
    unlock();
}

void optap_cuda_after_subscriber(bool is_sharing) {
    if (!usable()) return;
    lock();
    sharers += is_sharing;
    has_been_shared |= is_sharing;
    unlock();
    bool starts = starts_afterwards;
    admitting = starts_afterwards = false;
    if (starts) InitializeInjection();
    if (others_cpu_ns && others_cpu_ns != other_launchers_cpu_ns())
        optap_warn_unrecorded("CUDA work that other threads launched may be missing from the moment in which optap "
                              "began to share CUPTI with another profiler");
    others_cpu_ns = 0;
}

void optap_cuda_subscriber_left(void) {
    if (usable() && sharers) sharers--;
}

/* The watcher calls this when the driver arrives, which loads only the one tool that its variable names. */
OPTAP_EXPORT void optap_bind_hooks(const char *libraries) {
    (void)libraries;
    const char *holder = getenv("CUDA_INJECTION64_PATH"), *ours = getenv("OPTAP_CUDA_PROBE");
    if (!holder || !ours || strcmp(holder, ours) == 0) return;
    if (strcmp(holder, "none") == 0 || !*holder) /* which means no tool, and so leaves room for this one */
        setenv("CUDA_INJECTION64_PATH", ours, 1);
    else
        optap_warn_unrecorded("CUDA is not recorded: CUDA_INJECTION64_PATH is set to '%s'", holder);
}
