/* Makes a running msPTI hand over its records, and stops it. */
#include "mspti.h"

#define SILENCE_NS 2000000000

pthread_mutex_t mspti_lock = PTHREAD_MUTEX_INITIALIZER;
struct mspti mspti;

bool mspti_running(void) { return __atomic_load_n(&mspti.phase, __ATOMIC_ACQUIRE) == RUNNING; }

int enable_activity(int kind) { return OPTAP_CALL_ORIGINAL(msptiActivityEnable, (int), kind); }
static void disable_activity(int kind) { OPTAP_CALL_ORIGINAL(msptiActivityDisable, (int), kind); }
static void flush(void) { OPTAP_CALL_ORIGINAL(msptiActivityFlushAll, (uint32_t), 1); }

/* ---- Stopping ---- */

void unsubscribe_mspti(void) {
    disable_activity(KIND_KERNEL);
    disable_activity(KIND_COMMUNICATION);
    disable_activity(KIND_CORRELATION);
    flush();
    OPTAP_CALL_ORIGINAL(msptiUnsubscribe, (void *), mspti.subscriber);
    __atomic_store_n(&mspti.reading, false, __ATOMIC_RELEASE);
}

bool stop_mspti(bool exiting) {
    if (__atomic_exchange_n(&mspti.phase, OFF, __ATOMIC_ACQ_REL) != RUNNING) return false;
    unsubscribe_mspti();
    close_launch_table(exiting);
    return true;
}

void stop_mspti_at_exit(void) {
    HOLD(mspti_lock);
    stop_mspti(true);
}

/* ---- Collecting, with the lock held ---- */

/* A flush takes only what msPTI has read. Nothing but disabling a kind makes the driver hand over the rest. */
static void empty_driver(void) {
    disable_activity(KIND_KERNEL);
    enable_activity(KIND_KERNEL);
    flush();
}

static void stop_if_silent(int64_t patience_ns) {
    if (!is_silent(patience_ns)) return;
    stop_mspti(false);
    optap_warn("msPTI did not report Ascend kernels that had run, so they are timed by events; "
               "OPTAP_ASCEND_TIMING=event does so from the start");
}

bool flush_mspti(void) {
    if (!mspti_running()) return false;
    HOLD(mspti_lock);
    if (mspti.phase != RUNNING) return false;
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
    HOLD(mspti_lock);
    if (mspti.phase != RUNNING || !(count_owed() || graph_kernels_may_come())) return;
    empty_driver();
    stop_if_silent(0);
    deliver_finished();
}
