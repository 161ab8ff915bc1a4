/* The sampling loop, on a thread that needs no GIL, so that optap's other work cannot delay it and bias the samples. */
#define _GNU_SOURCE
#include "sampler.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "shared.h"

#ifndef SYS_sched_setattr /* the headers may be older than the kernel */
#define SYS_sched_setattr (SYS_read == 0 ? 314 : 274)
#endif

#define LONGEST_ROW_NS (900 * MS)
#define IDLE_AFTER_NS (2000 * MS)
#define IDLE_THREADS_PER_TICK 8 /* of a process */
#define LATE_NS 250000
#define PAUSED_INTERVAL_NS (500 * MS)
/* Under a budget: how often to look for a step that is overdue and for how long to follow it, and what the samples
 * may cost while no step is of interest. */
#define GLANCE_NS (40 * MS)
#define OVERDUE_FOR_NS (500 * MS)
#define RESTING_SHARE_OF_A_CORE 0.0014
#define LONGEST_REST_NS (250 * MS)
#define SPARE_CORE_DISCOUNT 6 /* time on a core that nobody wanted costs the program nothing, but is still limited */
#define THREAD_STATE_BYTES 272
#define NEXT_THREAD 8 /* in a thread state of any version */

struct sampler {
    pthread_t thread;
    pthread_mutex_t lock;
    const struct optap_control *control;
    const uint32_t *switches;
    int64_t interval_ns;
    double share_of_a_core;
    size_t most_bytes;
    int cores, tid_in_pthread;
    uint64_t stopped, dropped;
    struct process *processes;
    struct stack_reader *reader;
    struct buffer records, taken;
};

bool reserve(struct buffer *buffer, size_t bytes) {
    if (buffer->length + bytes <= buffer->capacity) return true;
    size_t capacity = 2 * (buffer->length + bytes);
    char *grown = realloc(buffer->bytes, capacity);
    if (grown) buffer->bytes = grown, buffer->capacity = capacity;
    return grown;
}

void append(struct buffer *buffer, const void *bytes, size_t length) {
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
}

/* ---- Rows ---- */

/* Ends the thread's open row, if any, and unless `kind` is LAST_ROW begins one with its latest sample. */
static void cut_row(struct sampler *sampler, const struct process *process, struct thread *thread, enum record_kind kind,
                    int64_t now_ns) {
    if (kind == LAST_ROW && !thread->count) return;
    /* A sample stands for the time from halfway after the one before to halfway before the next. */
    int64_t lead_ns = thread->sampled_ns ? (now_ns - thread->sampled_ns) / 2 : 0, at_ns = now_ns - lead_ns;
    size_t site_bytes = kind == NEW_ROW ? thread->stack.depth * sizeof *thread->stack.sites : 0;
    struct row_record record = {kind, (uint32_t)(sizeof record + site_bytes), process->key, thread->task.tid, at_ns,
                                (uint32_t)thread->count, (uint32_t)(lead_ns / 1000), thread->stack.hash, thread->activity};
    bool has_room = reserve(&sampler->records, record.size);
    if (has_room) {
        append(&sampler->records, &record, sizeof record);
        append(&sampler->records, thread->stack.sites, site_bytes);
    }
    sampler->dropped += !has_room;
    thread->row_start_ns = at_ns;
    thread->count = has_room && kind != LAST_ROW;
}

static void end_rows(struct sampler *sampler, const struct process *process) {
    for (struct thread *thread = process->threads; thread; thread = thread->next) {
        cut_row(sampler, process, thread, LAST_ROW, optap_now());
        thread->sampled_ns = 0;
    }
}

/* ---- Threads ---- */

static void remove_thread(struct sampler *sampler, const struct process *process, struct thread **link) {
    struct thread *thread = *link;
    cut_row(sampler, process, thread, LAST_ROW, optap_now());
    close_task(&thread->task);
    *link = thread->next;
    free(thread);
}

/* Before 3.12, Python's own note of the number is absent, or stale after a fork. */
static int32_t read_tid(const struct sampler *sampler, const struct process *process, const char *state) {
    const struct layout *layout = &process->layout;
    int32_t tid = 0;
    if (layout->thread_tid >= 0) return int_at(state, layout->thread_tid);
    read_memory(process, word_at(state, layout->thread_pthread) + (uint64_t)sampler->tid_in_pthread, &tid, sizeof tid);
    return tid;
}

static struct thread **find_thread(struct thread **link, int32_t tid) {
    while (*link && (*link)->task.tid != tid) link = &(*link)->next;
    return link;
}

/* Thread states are numbered, and new ones go to the front of their list. So only those need to be read. */
static void add_new_threads(struct sampler *sampler, struct process *process, uint64_t address) {
    const struct layout *layout = &process->layout;
    uint64_t newest = process->newest_thread, unstarted = UINT64_MAX, newer = UINT64_MAX, seen = newest;
    while (address) {
        char state[THREAD_STATE_BYTES];
        if (!read_memory(process, address, state, (size_t)layout->thread_number + 8)) return;
        uint64_t number = word_at(state, layout->thread_number);
        if (number >= newer) return; /* it was freed under our eyes */
        if (number <= newest) break;
        if (newer == UINT64_MAX) seen = number;
        newer = number;
        /* Until a thread runs, its state has no thread's number, or that of the thread which started it. */
        int32_t tid = has_frames(process, address) ? read_tid(sampler, process, state) : 0;
        struct thread **link = tid > 0 ? find_thread(&process->threads, tid) : NULL;
        if (link && !*link && (*link = calloc(1, sizeof **link))) open_task(&(*link)->task, process, tid);
        if (!link || !*link) unstarted = number;
        else if ((*link)->number < number) (*link)->address = address, (*link)->number = number, (*link)->task.turns = 0;
        address = word_at(state, NEXT_THREAD);
    }
    process->newest_thread = unstarted <= seen ? unstarted - 1 : seen;
}

/* False if the thread has ended. */
static bool sample_thread(struct sampler *sampler, struct process *process, struct thread *thread) {
    if (!poll_task(&thread->task, process)) return false;
    int64_t now_ns = optap_now();
    bool may_have_moved = thread->task.has_run || thread->activity.state == RUNNING || !thread->sampled_ns;
    if (may_have_moved) thread->ran_ns = now_ns;
    if (sampler->records.length > sampler->most_bytes) {
        cut_row(sampler, process, thread, LAST_ROW, now_ns);
        thread->sampled_ns = 0;
        sampler->dropped++;
        return true;
    }
    struct activity activity = thread->activity;
    if (now_ns - thread->ran_ns < IDLE_AFTER_NS) activity = read_activity(thread, process);
    bool is_same = thread->count && !memcmp(&activity, &thread->activity, sizeof activity);
    /* A new row needs a new reading: the thread may just have woken, and its old sites may have been forgotten. */
    if (may_have_moved || (!is_same && thread->stack.depth)) {
        struct stack stack = {0};
        /* A native thread may have a thread state only while it calls Python. */
        bool has_state = read_word(process, thread->address + (uint64_t)process->layout.thread_number) == thread->number;
        if (has_state && !read_stack(sampler->reader, process, thread->address, &thread->stack, &stack)) {
            thread->task.turns = 0; /* so that it is read again. The samples on either side share its time */
            if (now_ns - thread->sampled_ns < LONGEST_ROW_NS) return true;
            stack.depth = 0;
        }
        now_ns = optap_now(); /* asking /proc took longer than many ops last, and a sample's time is its stack's */
        is_same &= stack.depth == thread->stack.depth && stack.hash == thread->stack.hash;
        thread->stack = stack;
    }
    thread->activity = activity;
    enum record_kind next = !thread->stack.depth ? LAST_ROW : is_same ? SAME_ROW : NEW_ROW;
    if (is_same && now_ns - thread->row_start_ns < LONGEST_ROW_NS) thread->count++;
    else cut_row(sampler, process, thread, next, now_ns);
    thread->sampled_ns = now_ns;
    return true;
}

/* ---- Processes ---- */

/* Its memory is gone after exit, and after exec. */
static bool read_interpreter(const struct process *process, uint64_t *interpreter) {
    uint64_t address = process->runtime + (uint64_t)process->layout.main_interpreter;
    return read_memory(process, address, interpreter, sizeof *interpreter);
}

static void sample_process(struct sampler *sampler, struct process *process, uint64_t interpreter) {
    const struct layout *layout = &process->layout;
    if (!interpreter) { /* Python has not started, or has been finalized and may start anew */
        while (process->threads) remove_thread(sampler, process, &process->threads);
        process->gil_address = process->newest_thread = 0;
        return;
    }
    if (!process->gil_address) {
        uint64_t gil = layout->runtime_gil >= 0 ? process->runtime + (uint64_t)layout->runtime_gil
                                                : read_word(process, interpreter + (uint64_t)layout->interpreter_gil);
        if (!gil) return;
        process->gil_address = gil + (uint64_t)layout->gil_holder;
    }
    add_new_threads(sampler, process, read_word(process, interpreter + (uint64_t)layout->first_thread));
    if (!read_memory(process, process->gil_address, &process->gil, sizeof process->gil)) return;
    /* Where many threads have long been idle they take turns, and leave the budget to those that work. */
    uint32_t groups = 1 + process->idle_threads / IDLE_THREADS_PER_TICK, idle = 0;
    int64_t now_ns = optap_now();
    process->turn++;
    for (struct thread **link = &process->threads, *thread; (thread = *link);) {
        bool is_idle = thread->sampled_ns - thread->ran_ns > IDLE_AFTER_NS && thread->address != process->gil.holder;
        bool is_skipped = is_idle && idle++ % groups != process->turn % groups && now_ns - thread->sampled_ns < LONGEST_ROW_NS;
        if (is_skipped || sample_thread(sampler, process, thread)) {
            link = &thread->next;
            continue;
        }
        if (!thread->ran_ns) process->newest_thread = 0; /* just after a fork, the number was still the parent's */
        remove_thread(sampler, process, link);
    }
    process->idle_threads = idle;
}

static void remove_process(struct sampler *sampler, struct process **link) {
    struct process *process = *link;
    while (process->threads) remove_thread(sampler, process, &process->threads);
    struct row_record record = {.kind = PROCESS_ENDED, .size = sizeof record, .key = process->key};
    if (reserve(&sampler->records, sizeof record)) append(&sampler->records, &record, sizeof record);
    close(process->memory);
    *link = process->next;
    free(process);
}

static void tick(struct sampler *sampler, bool paused) {
    for (struct process **link = &sampler->processes, *process; (process = *link);) {
        uint64_t interpreter;
        if (!read_interpreter(process, &interpreter)) {
            remove_process(sampler, link);
            continue;
        }
        if (paused) end_rows(sampler, process);
        else sample_process(sampler, process, interpreter);
        link = &process->next;
    }
}

/* ---- The loop ---- */

static int64_t own_cpu_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (int64_t)used.tv_sec * 1000 * MS + used.tv_nsec;
}

/* On a full machine, a thread that asks for short turns gets its core at once (Linux 6.12), and not only when the
 * program blocks. */
static void ask_for_short_turns(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attributes = {.size = sizeof attributes, .policy = SCHED_OTHER, .nice = getpriority(PRIO_PROCESS, 0),
                    .runtime_ns = 100000};
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

/* The C library keeps it in the struct that a pthread_t points to, at the same place in every process. */
static int find_tid_in_pthread(void) {
    int32_t tid = (int32_t)syscall(SYS_gettid);
    int offset = 0;
    while (offset < 1024 && int_at((const char *)pthread_self(), offset) != tid) offset += 4;
    return offset;
}

/* Whether this thread has taken its core from another. The kernel counts all that run or are ready, this one too. */
static bool is_machine_full(int load_file, int cores) {
    char text[128] = {0};
    int ready;
    return pread(load_file, text, sizeof text - 1, 0) <= 0 || sscanf(text, "%*s %*s %*s %d", &ready) != 1 || ready > cores;
}

/* A pause, a resumption or the end cuts the sleep short. */
static bool wakes_late(const struct sampler *sampler, uint32_t switches, int64_t wait_ns) {
    int64_t due_ns = optap_now() + wait_ns;
    struct timespec wait = {wait_ns / (1000 * MS), wait_ns % (1000 * MS)};
    syscall(SYS_futex, sampler->switches, FUTEX_WAIT, switches, &wait, NULL, 0);
    return optap_now() - due_ns > LATE_NS;
}

static bool is_of_interest(const struct optap_control *control) {
    uint64_t overdue_for_ns = (uint64_t)(optap_now() - __atomic_load_n(&control->overdue_ns, __ATOMIC_RELAXED));
    return !is_paused(__atomic_load_n(&control->switches, __ATOMIC_RELAXED)) || overdue_for_ns < OVERDUE_FOR_NS;
}

/* Under a budget, samples are sparse except in a recorded step, or in one that is overdue. */
static void rest(const struct sampler *sampler, int64_t wait_ns, int64_t rest_ns, uint64_t random) {
    bool was_of_interest = is_of_interest(sampler->control);
    int64_t longest_ns = was_of_interest ? wait_ns : rest_ns < LONGEST_REST_NS ? rest_ns : LONGEST_REST_NS;
    if (longest_ns < wait_ns) longest_ns = wait_ns;
    int64_t due_ns = optap_now() + longest_ns / 2 + (int64_t)(random % (uint64_t)longest_ns);
    for (int64_t left_ns; (left_ns = due_ns - optap_now()) > 0 && !__atomic_load_n(&sampler->stopped, __ATOMIC_ACQUIRE);) {
        uint32_t switches = __atomic_load_n(sampler->switches, __ATOMIC_ACQUIRE);
        if (!was_of_interest && (was_of_interest = is_of_interest(sampler->control))) /* not at once, at a step's edge */
            due_ns = optap_now() + (int64_t)(random % (uint64_t)wait_ns);
        else wakes_late(sampler, switches, left_ns < GLANCE_NS ? left_ns : GLANCE_NS);
    }
}

static void *keep_sampling(void *argument) {
    struct sampler *sampler = argument;
    ask_for_short_turns();
    sampler->tid_in_pthread = find_tid_in_pthread();
    uint64_t random = (uint64_t)optap_now();
    int64_t used_ns = own_cpu_ns(), cost_ns = 0;
    int load_file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    bool is_full = false, was_late = false;
    bool has_budget = sampler->control->has_budget; /* which counts time on a spare core too */
    while (!__atomic_load_n(&sampler->stopped, __ATOMIC_ACQUIRE)) {
        uint32_t switches = __atomic_load_n(sampler->switches, __ATOMIC_ACQUIRE);
        pthread_mutex_lock(&sampler->lock);
        tick(sampler, is_paused(switches) && !has_budget);
        pthread_mutex_unlock(&sampler->lock);
        int64_t before_ns = used_ns;
        used_ns = own_cpu_ns();
        if (random >> 62 == 0 && !has_budget) is_full = is_machine_full(load_file, sampler->cores);
        /* Averaged over many ticks, so that a stack which is dear to read does not lengthen its own interval. */
        cost_ns += ((used_ns - before_ns) / (is_full || has_budget ? 1 : SPARE_CORE_DISCOUNT) - cost_ns) / 32;
        int64_t wait_ns = (int64_t)((double)cost_ns / sampler->share_of_a_core);
        if (wait_ns < sampler->interval_ns) wait_ns = sampler->interval_ns;
        random = optap_hash_step(random, (uint64_t)used_ns);
        if (has_budget) {
            rest(sampler, wait_ns, (int64_t)((double)cost_ns / RESTING_SHARE_OF_A_CORE), random);
            continue;
        }
        wait_ns = is_paused(switches) ? PAUSED_INTERVAL_NS : wait_ns / 2 + (int64_t)(random % (uint64_t)wait_ns);
        bool is_late = wakes_late(sampler, switches, wait_ns);
        /* It may have got its core only because the program has just blocked, so it draws another moment. Where it is
         * always late, that would gain nothing. */
        if (is_late && !was_late) wakes_late(sampler, switches, (int64_t)(random % (uint64_t)sampler->interval_ns));
        was_late = is_late;
    }
    close(load_file);
    return NULL;
}

/* ---- Called from sampler.py ---- */

/* Samples are dropped while more than `most_bytes` wait to be taken. */
OPTAP_EXPORT struct sampler *optap_start_sampler(const struct optap_control *control, int64_t interval_ns,
                                                 double share_of_a_core, int cores, size_t most_bytes) {
    struct sampler *sampler = malloc(sizeof *sampler);
    if (!sampler) return NULL;
    *sampler = (struct sampler){.lock = PTHREAD_MUTEX_INITIALIZER, .control = control, .switches = &control->switches,
                                .interval_ns = interval_ns,
                                .share_of_a_core = share_of_a_core, .cores = cores, .most_bytes = most_bytes,
                                .reader = new_stack_reader(&sampler->records)};
    if (sampler->reader && !pthread_create(&sampler->thread, NULL, keep_sampling, sampler)) return sampler;
    free(sampler->reader);
    free(sampler);
    return NULL;
}

/* `memory` is a descriptor of its /proc/PID/mem, which stays the caller's. */
OPTAP_EXPORT bool optap_sample_process(struct sampler *sampler, uint32_t key, int32_t pid, int32_t outer_pid, int memory,
                                       uint64_t runtime, const struct layout *layout) {
    struct process *process = malloc(sizeof *process);
    if (!process || (memory = fcntl(memory, F_DUPFD_CLOEXEC, 0)) < 0) return free(process), false;
    pthread_mutex_lock(&sampler->lock);
    *process = (struct process){.next = sampler->processes, .key = key, .pid = pid, .outer_pid = outer_pid,
                                .memory = memory, .layout = *layout, .runtime = runtime};
    sampler->processes = process;
    pthread_mutex_unlock(&sampler->lock);
    return true;
}

/* The records since the last call, which last until the next. */
OPTAP_EXPORT const char *optap_take_samples(struct sampler *sampler, size_t *length, uint64_t *dropped) {
    pthread_mutex_lock(&sampler->lock);
    struct buffer full = sampler->records;
    sampler->records = sampler->taken;
    sampler->records.length = 0;
    sampler->taken = full;
    *dropped = sampler->dropped;
    sampler->dropped = 0;
    pthread_mutex_unlock(&sampler->lock);
    *length = full.length;
    return full.bytes;
}

/* Ends every row. Call it once. */
OPTAP_EXPORT void optap_stop_sampler(struct sampler *sampler) {
    __atomic_store_n(&sampler->stopped, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, sampler->switches, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    pthread_join(sampler->thread, NULL);
    pthread_mutex_lock(&sampler->lock);
    while (sampler->processes) remove_process(sampler, &sampler->processes);
    pthread_mutex_unlock(&sampler->lock);
}

OPTAP_EXPORT void optap_free_sampler(struct sampler *sampler) {
    free(sampler->records.bytes);
    free(sampler->taken.bytes);
    free(sampler->reader);
    free(sampler);
}
