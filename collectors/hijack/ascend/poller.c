/* Collects finished work in the background, and what is left of it when recording ends. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "background.h"
#include "tasks.h"

#define POLLS_PER_FLUSH 10
#define IDLE_POLLS 250 /* the thread then ends, so that it cannot keep a finished program alive */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* held during a poll */
static bool running, woken, exiting;

static void *poll_until_idle(void *unused) {
    pthread_setname_np(pthread_self(), "optap-ascend");
    optap_begin_own_calls();
    bool flush_again = false;
    for (unsigned polls = 0, idle = 0;; polls++) {
        nap();
        HOLD(lock);
        if (exiting) return NULL;
        bool new_work = __atomic_exchange_n(&woken, false, __ATOMIC_SEQ_CST);
        flush_again = polls % POLLS_PER_FLUSH == 0 ? flush_mspti() : flush_again;
        idle = poll_events() || new_work || flush_again ? 0 : idle + 1;
        if (idle < IDLE_POLLS && optap_attached()) continue;
        __atomic_store_n(&running, false, __ATOMIC_SEQ_CST);
        /* A launch that came just now has either started a thread, or left its work to this one. */
        if (!__atomic_load_n(&woken, __ATOMIC_SEQ_CST) || __atomic_exchange_n(&running, true, __ATOMIC_SEQ_CST))
            return NULL;
    }
}

void optap_ascend_flush(void) {
    optap_begin_own_calls();
    await_events();
    await_mspti();
    optap_end_own_calls();
}

static void finish(void) {
    if (mutexes_held) return; /* a signal handler has called exit from inside a hook */
    if (optap_attached()) optap_ascend_flush();
    HOLD(lock);
    exiting = true;
    optap_begin_own_calls();
    stop_mspti_at_exit();
    optap_end_own_calls();
    abandon_events();
}

/* Registered after the first task, so as to run before the destructors of all that the runtime made for it. */
static void register_finish(void) { atexit(finish); }

void wake_poller(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    __atomic_store_n(&woken, true, __ATOMIC_SEQ_CST);
    if (__atomic_exchange_n(&running, true, __ATOMIC_SEQ_CST)) return;
    pthread_once(&once, register_finish);
    if (!optap_start_thread(poll_until_idle)) __atomic_store_n(&running, false, __ATOMIC_SEQ_CST);
}

void keep_runtime_loaded(void) {
    static bool kept;
    if (runtime_is_simulated() || __atomic_exchange_n(&kept, true, __ATOMIC_RELAXED)) return;
    optap_keep_loaded(optap_find_original("rtEventRecord"));
    optap_keep_loaded(optap_find_original("aclrtRecordEvent"));
}

static void reset_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    running = woken = false;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, reset_in_child); }
