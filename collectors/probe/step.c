/* Steps, the events that they are inferred from, and the sample of the host's heap that goes with them. */
#define _GNU_SOURCE
#include "step.h"

#include <malloc.h>
#include <sys/syscall.h>
#include <unistd.h>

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

void optap_sample_heap(void) {
    struct recorder *recorder = recording_recorder();
    if (!recorder) return;
    int64_t now = optap_now(), before_ns = thread_cpu_ns();
    struct mallinfo2 heap = mallinfo2();
    STORE(recorder->next_heap_sample_ns, now + (thread_cpu_ns() - before_ns) * HEAP_SAMPLE_SHARE);
    optap_record_memory_sample(OPTAP_HOST, "malloc", (int64_t)(heap.uordblks + heap.hblkhd),
                               (int64_t)(heap.arena + heap.hblkhd));
}

#else
void optap_sample_heap(void) {}
#endif

static void (*sample_framework)(void);

void optap_sample_between_steps(void (*sample)(void)) { RELEASE(sample_framework, sample); }

static void sample_memory(struct recorder *recorder, uint32_t window) {
    if (is_paused(window)) return;
    if (optap_now() >= LOAD(recorder->next_heap_sample_ns)) optap_sample_heap();
    if (ACQUIRE(sample_framework)) sample_framework();
}

void optap_step(enum optap_step_source source) {
    struct recorder *recorder = current_recorder();
    if (!recorder) return;
    uint32_t window = current_window(recorder->control);
    sample_memory(recorder, window);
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

void optap_note_loop(enum optap_loop_event event, uint64_t object_id, enum optap_loop_work work) {
    struct recorder *recorder = current_recorder();
    if (!recorder || LOAD(recorder->next_step[OPTAP_STEP_SOURCE_EXPLICIT])) return;
    int64_t *lost_events = &recorder->next_step[OPTAP_STEP_SOURCE_OPTIMIZER];
    uint32_t window = current_window(recorder->control);
    bool is_fetch = event == OPTAP_LOOP_FETCH || event == OPTAP_LOOP_FETCH_BY_CALL;
    if (is_fetch || event <= OPTAP_LOOP_STEPPED_ALONE || event == OPTAP_LOOP_TOKEN) sample_memory(recorder, window);
    struct optap_scope_record record = {
        .id = object_id,
        .parent = (uint64_t)recorder->step_start_ns[OPTAP_STEP_SOURCE_OPTIMIZER], /* the process's first record */
        .start_ns = optap_now(),
        .children_ns = LOAD(*lost_events) << 32 | window, /* a step is whole if its two ends agree in this */
        .value = work,
        .name = (uint32_t)syscall(SYS_gettid),
        .detail = event,
    };
    /* Like a text, since the steps after a lost event have the wrong numbers. */
    if (optap_append(recorder, OPTAP_STEP, DEFINITION, &record, sizeof record)) return;
    FETCH_ADD(*lost_events, 1);
    count_dropped(recorder);
}
