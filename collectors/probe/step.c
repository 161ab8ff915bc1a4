/* Steps, and the sample of the host's heap that goes with them. */
#include <malloc.h>

#include "recorder.h"

#if __GLIBC_PREREQ(2, 33)

/* mallinfo2 walks every free chunk, so it gets at most one part in this many of the time. */
#define HEAP_SAMPLE_SHARE 500

/* CPU time, or being descheduled once would silence the samples for seconds. */
static int64_t thread_cpu_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void sample_heap(struct recorder *recorder, int64_t now) {
    if (now < LOAD(recorder->next_heap_sample_ns)) return;
    int64_t before_ns = thread_cpu_ns();
    struct mallinfo2 heap = mallinfo2();
    STORE(recorder->next_heap_sample_ns, now + (thread_cpu_ns() - before_ns) * HEAP_SAMPLE_SHARE);
    optap_record_memory_sample(OPTAP_HOST, "malloc", (int64_t)(heap.uordblks + heap.hblkhd),
                               (int64_t)(heap.arena + heap.hblkhd));
}

#else
#define sample_heap(recorder, now)
#endif

void optap_step(enum optap_step_source source) {
    struct recorder *recorder = current_recorder();
    if (!recorder) return;
    if (source != OPTAP_STEP_SOURCE_EXPLICIT && LOAD(recorder->next_step[OPTAP_STEP_SOURCE_EXPLICIT])) return;
    if (source == OPTAP_STEP_SOURCE_DECODING && LOAD(recorder->next_step[OPTAP_STEP_SOURCE_OPTIMIZER])) return;
    uint32_t window = current_window(recorder->control);
    if (!is_paused(window)) sample_heap(recorder, optap_now());
    int64_t now = optap_now();
    int64_t start_ns = __atomic_exchange_n(&recorder->step_start_ns[source], now, __ATOMIC_RELAXED);
    struct optap_scope_record step = {
        .start_ns = start_ns,
        .duration_ns = now > start_ns ? now - start_ns : 0,
        .value = FETCH_ADD(recorder->next_step[source], 1),
        .detail = source,
    };
    if (__atomic_exchange_n(&recorder->step_window[source], window, __ATOMIC_RELAXED) != window || is_paused(window))
        return;
    if (!optap_append(recorder, OPTAP_STEP, ORDINARY, &step, sizeof step)) count_dropped(recorder);
}
