/* What the ways of timing a task share: which are allowed, delivering a row, and waiting for the device. */
#include <stdlib.h>
#include <string.h>

#include "tasks.h"

/* How long to wait for a device that has stopped finishing things, and at most for one that goes on. */
#define STALL_NS 500000000
#define LONGEST_WAIT_NS 5000000000

bool timing_allowed(enum optap_timing timing) {
    static int best = -1;
    if (__atomic_load_n(&best, __ATOMIC_RELAXED) < 0) {
        const char *asked = getenv("OPTAP_ASCEND_TIMING") ?: "";
        int chosen = !strcmp(asked, "enqueue") ? OPTAP_TIMING_ENQUEUE
                     : !strcmp(asked, "event") ? OPTAP_TIMING_EVENT
                                               : OPTAP_TIMING_DEVICE;
        if (*asked && chosen == OPTAP_TIMING_DEVICE && strcmp(asked, "device") != 0)
            optap_warn("OPTAP_ASCEND_TIMING=%.40s is ignored: choose device, event or enqueue", asked);
        __atomic_store_n(&best, chosen, __ATOMIC_RELAXED);
    }
    return (int)timing >= __atomic_load_n(&best, __ATOMIC_RELAXED);
}

int64_t enqueued_at(const struct task *task) { return OPTAP_WORK_FIELD(&task->work, start_ns); }

void deliver_as_enqueued(struct task *task) {
    if (task->generation != optap_generation()) return; /* its session has ended, and has counted it */
    if (task->timer == BY_MSPTI) return keep_event_times(task);
    optap_record_work(&task->work);
    optap_await(-1);
}

void deliver_task(struct task *task, enum optap_timing timing, int64_t start_ns, int64_t duration_ns) {
    optap_time_work(&task->work, timing, start_ns, duration_ns);
    deliver_as_enqueued(task);
}

void wait_for_device(uint64_t (*count_outstanding)(const void *), const void *argument) {
    int64_t began_ns = optap_now(), progress_ns = began_ns;
    for (uint64_t fewest = UINT64_MAX, left; (left = count_outstanding(argument)); nap()) {
        if (left < fewest) fewest = left, progress_ns = optap_now();
        if (optap_now() - progress_ns > STALL_NS || optap_now() - began_ns > LONGEST_WAIT_NS) return;
    }
}
