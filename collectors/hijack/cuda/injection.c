/* The probe's life: started by the driver or optap.profile(), flushed while it runs, quiet in pauses, and stopped. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "background.h"
#include "probe.h"

#define FLUSH_INTERVAL_NS 100000000
#define LONGEST_LINGER_NS 2000000000 /* how long into a pause CUPTI stays on for kernels that were launched before it */

/* Held across flushes, so that none is under way once the probe has stopped. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *subscriber;
static pid_t owner; /* a forked child has the state but not the device, and a flush there can hang */
static bool flusher_running, listening;
static int64_t paused_ns; /* zero while recording */
static uint32_t yielded_generation;

static void stop_locked(void) {
    if (!subscriber) return;
    disable_activities();
    flush_activities(FLUSH_FORCED);
    nvidia.cuptiUnsubscribe(subscriber);
    subscriber = NULL;
    listening = false;
}

static void stop_if_refused(int result) {
    if (!result) return;
    optap_warn_unrecorded("CUDA is not recorded: CUPTI answered %s", describe_result(result));
    stop_locked();
}

static void follow_switch(bool recording) {
    pthread_mutex_lock(&lock);
    paused_ns = recording ? 0 : optap_now();
    if (subscriber && recording && !listening) {
        stop_if_refused(enable_activities());
        if ((listening = subscriber != NULL)) enable_callbacks(subscriber);
    }
    pthread_mutex_unlock(&lock);
}

static void fall_quiet_if_due(void) {
    if (!listening || !paused_ns || (kernels_are_owed() && optap_now() - paused_ns < LONGEST_LINGER_NS)) return;
    if (!try_to_disable_callbacks(subscriber)) return;
    disable_activities();
    listening = false;
}

/* CUPTI's own timer hands over only full buffers. */
static void *flush_now_and_then(void *unused) {
    pthread_setname_np(pthread_self(), "optap-cuda");
    for (bool running = true; running;) {
        nanosleep(&(struct timespec){.tv_nsec = FLUSH_INTERVAL_NS}, NULL);
        pthread_mutex_lock(&lock);
        if (!optap_attached()) stop_locked(); /* optap is gone: give the program its full speed back */
        if (subscriber) flush_activities(0);
        if (subscriber) fall_quiet_if_due();
        running = flusher_running = subscriber && !optap_is_last_thread();
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

/* Does not wait for the device: a kernel that never ends must not keep the program from exiting. */
static void flush_at_exit(void) {
    if (owner != getpid()) return;
    pthread_mutex_lock(&lock);
    if (subscriber) flush_activities(FLUSH_FORCED);
    subscriber = NULL;
    pthread_mutex_unlock(&lock);
}

static void start_locked(void) {
    if (subscriber || yielded_generation == optap_generation()) return;
    if (!(subscriber = subscribe_to_cupti(on_callback))) return;
    if (owner) forget_origins();
    if (!owner) atexit(flush_at_exit);
    owner = getpid();
    stop_if_refused(prepare_activities());
    if (!subscriber) return;
    follow_contexts(subscriber);
    optap_note_loaded(OPTAP_RUNTIME_CUDA);
    if (!flusher_running) flusher_running = optap_start_thread(flush_now_and_then);
}

static bool usable(void) { return !owner || owner == getpid(); }

/* The driver calls this as it starts, in the library that CUDA_INJECTION64_PATH names. */
OPTAP_EXPORT int InitializeInjection(void) {
    static __thread bool starting; /* CUPTI may start the driver, which calls here again */
    if (starting || !usable() || !optap_attached()) return 1;
    int program_errno = errno;
    starting = true;
    pthread_mutex_lock(&lock);
    start_locked();
    pthread_mutex_unlock(&lock);
    optap_follow_switch(follow_switch);
    starting = false;
    errno = program_errno;
    return 1;
}

/* Waits for the work launched so far, records it, and frees CUPTI for another tool. */
OPTAP_EXPORT void optap_cuda_stop(void) {
    if (!usable()) return;
    pthread_mutex_lock(&lock);
    if (subscriber) synchronize_contexts();
    stop_locked();
    pthread_mutex_unlock(&lock);
}

/* For good, since torch.profiler keeps CUPTI once it has had it. */
OPTAP_EXPORT void optap_cuda_yield(void) {
    yielded_generation = optap_generation();
    optap_cuda_stop();
    optap_warn_unrecorded("CUDA is not recorded from where the program started torch.profiler: "
                          "CUPTI serves one tool at a time");
}

/* The watcher calls this when the driver arrives, which loads only the one tool that its variable names. */
OPTAP_EXPORT void optap_bind_hooks(const char *libraries) {
    (void)libraries;
    const char *holder = getenv("CUDA_INJECTION64_PATH"), *ours = getenv("OPTAP_CUDA_PROBE");
    if (holder && ours && strcmp(holder, ours) != 0)
        optap_warn_unrecorded("CUDA is not recorded: CUDA_INJECTION64_PATH is set to '%s'", holder);
}
