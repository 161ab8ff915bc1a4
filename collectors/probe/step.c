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

/* Steps that share this are whole. Under a budget all are kept, and the collector tells which were recorded. */
static uint32_t kept_window(const struct recorder *recorder, uint32_t window) { return recorder->control->has_budget ? 0 : window; }

void optap_step(enum optap_step_source source) {
    struct recorder *recorder = current_recorder();
    if (!recorder) return;
    uint32_t window = current_window(recorder->control);
    sample_memory(recorder, window);
    window = kept_window(recorder, window);
    int64_t now = optap_take_turn(OPTAP_TURN_EXPLICIT, 0, true);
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

static int64_t take_turn(enum optap_loop_event event, uint64_t object_id, uint32_t tid) {
    if (event <= OPTAP_LOOP_STEPPED_ALONE) return optap_take_turn(OPTAP_TURN_OPTIMIZER, object_id, true);
    if (event == OPTAP_LOOP_TOKEN || event == OPTAP_LOOP_REQUEST)
        return optap_take_turn(OPTAP_TURN_SERVING, tid, event == OPTAP_LOOP_TOKEN);
    if (event == OPTAP_LOOP_FETCH || event == OPTAP_LOOP_FETCH_BY_CALL) return optap_take_turn(OPTAP_TURN_LOADER, object_id, true);
    return optap_now();
}

void optap_note_loop(enum optap_loop_event event, uint64_t object_id, enum optap_loop_work work) {
    struct recorder *recorder = current_recorder();
    if (!recorder || LOAD(recorder->next_step[OPTAP_STEP_SOURCE_EXPLICIT])) return;
    int64_t *lost_events = &recorder->next_step[OPTAP_STEP_SOURCE_OPTIMIZER];
    uint32_t window = current_window(recorder->control);
    bool is_fetch = event == OPTAP_LOOP_FETCH || event == OPTAP_LOOP_FETCH_BY_CALL;
    if (is_fetch || event <= OPTAP_LOOP_STEPPED_ALONE || event == OPTAP_LOOP_TOKEN) sample_memory(recorder, window);
    /* Ops are not seen in a pause, and a loop over a loader that ran none would not be told for validation. */
    if (recorder->control->has_budget && is_paused(window) && event == OPTAP_LOOP_FETCH && !work) work = OPTAP_WORK_INFERENCE;
    window = kept_window(recorder, window);
    uint32_t tid = (uint32_t)syscall(SYS_gettid);
    int64_t now_ns = take_turn(event, object_id, tid);
    struct optap_scope_record record = {
        .id = object_id,
        .parent = (uint64_t)recorder->step_start_ns[OPTAP_STEP_SOURCE_OPTIMIZER], /* the process's first record */
        .start_ns = now_ns,
        .children_ns = LOAD(*lost_events) << 32 | window, /* a step is whole if its two ends agree in this */
        .value = work,
        .name = tid,
        .detail = event,
    };
    /* Like a text, since the steps after a lost event have the wrong numbers. */
    if (optap_append(recorder, OPTAP_STEP, DEFINITION, &record, sizeof record)) return;
    FETCH_ADD(*lost_events, 1);
    count_dropped(recorder);
}
