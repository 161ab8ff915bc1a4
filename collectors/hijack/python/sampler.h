/* The stack sampler. It runs in optap's own process, and only reads the program's memory and /proc. */
#ifndef OPTAP_SAMPLER_H
#define OPTAP_SAMPLER_H

#include <pthread.h>
#include <unistd.h>

#include "optap.h"

#define INNER_FRAMES 192 /* of a deeper stack, these and the outer ones are kept */
#define OUTER_FRAMES 64
#define MOST_FRAMES (INNER_FRAMES + 1 + OUTER_FRAMES)
#define LEFT_OUT 0 /* the site that stands for the frames between */
#define MS INT64_C(1000000)

/* Offsets in CPython's structs, which layouts.py explains. One that a version lacks is -1. */
struct layout {
    int32_t minor, main_interpreter, runtime_gil, interpreter_gil, gil_holder, first_thread;
    int32_t thread_cframe, thread_frame, thread_pthread, thread_tid, thread_number;
    int32_t frame_caller, frame_code, frame_instruction, frame_owner, frame_copy;
    int32_t code_flags, code_first_line, code_file, code_name, code_lines, code_bytecode, code_copies;
    int32_t object_size, text_kind_bit, ascii_size, text_size;
};

/* How CPython's GIL goes on from `last_holder`. */
struct gil {
    uint64_t holder;
    int32_t locked;
    uint64_t switches;
    pthread_cond_t released;
    pthread_mutex_t mutex;
    pthread_cond_t switched;
    pthread_mutex_t switch_mutex;
};

enum state { RUNNING, WANTS_GIL, BLOCKED };

struct activity {
    uint8_t state, holds_gil;
    char blocked_in[22];
};

struct stack {
    uint64_t hash; /* of its files, functions and lines. Two instructions of a line are different sites */
    uint64_t outermost; /* the address of that frame */
    uint32_t depth, sites[MOST_FRAMES]; /* innermost first */
};

/* What the kernel says of a thread. */
struct task {
    int32_t tid, outer_tid;
    int schedstat_file, syscall_file;
    uint64_t run_ns, turns;
    uint64_t latest_run_ns; /* between the last two looks */
    bool has_run;           /* the same, or true if unknown */
};

struct thread {
    struct thread *next;
    uint64_t address, number; /* of its thread state */
    struct task task;
    int64_t sampled_ns, ran_ns, row_start_ns;
    uint32_t count; /* of samples in its open row; zero if it has none */
    struct activity activity;
    struct stack stack;
};

struct process {
    struct process *next;
    uint32_t key;
    int32_t pid, outer_pid;
    int memory;
    struct layout layout;
    uint64_t runtime, code_type;
    uint64_t newest_thread; /* no thread state up to this number is still to be found */
    uint64_t gil_address;
    struct gil gil;
    struct thread *threads;
    uint32_t idle_threads, turn;
};

/* ---- What sample_rows.py decodes. Each record begins with its kind and its size ---- */

enum record_kind { SITE, NEW_ROW, SAME_ROW, LAST_ROW, PROCESS_ENDED };

/* A line of a function. Its file's name and its own follow, in characters of these widths. */
struct site_record {
    uint32_t kind, size, site, forgotten_site;
    int32_t line;
    uint16_t file_width, name_width;
    uint32_t file_bytes;
};

/* Ends a thread's open row, which had `count` samples. With NEW_ROW, the next row's sites follow. */
struct row_record {
    uint32_t kind, size, key;
    int32_t tid;
    int64_t at_ns;
    uint32_t count, lead_us; /* the second is from `at_ns` to the next row's first sample */
    uint64_t stack_hash;
    struct activity activity;
};

struct buffer {
    char *bytes;
    size_t length, capacity;
};

/* ---- stacks.c ---- */

struct stack_reader;
struct stack_reader *new_stack_reader(struct buffer *records);
bool has_frames(const struct process *process, uint64_t thread_state);
/* False if the frames changed too fast to be read. */
bool read_stack(struct stack_reader *reader, struct process *process, uint64_t thread_state, const struct stack *last,
                struct stack *stack);

/* ---- lines.c ---- */

OPTAP_EXPORT int optap_line_at(int minor, const uint8_t *table, size_t length, int first_line, int byte_offset);

/* ---- tasks.c ---- */

void open_task(struct task *task, const struct process *process, int32_t tid);
void close_task(struct task *task);
/* Notes whether it has run since last asked. False if it has ended. */
bool poll_task(struct task *task, const struct process *process);
struct activity read_activity(struct thread *thread, const struct process *process);

/* ---- sampler.c ---- */

/* Makes room for this many more bytes, so that `append` cannot fail. */
bool reserve(struct buffer *buffer, size_t bytes);
void append(struct buffer *buffer, const void *bytes, size_t length);

static inline bool read_memory(const struct process *process, uint64_t address, void *out, size_t bytes) {
    return pread(process->memory, out, bytes, (off_t)address) == (ssize_t)bytes;
}

/* Zero if it cannot be read. */
static inline uint64_t read_word(const struct process *process, uint64_t address) {
    uint64_t word;
    return read_memory(process, address, &word, sizeof word) ? word : 0;
}

static inline uint64_t word_at(const char *bytes, int offset) {
    uint64_t word;
    __builtin_memcpy(&word, bytes + offset, sizeof word);
    return word;
}

static inline int32_t int_at(const char *bytes, int offset) {
    int32_t number;
    __builtin_memcpy(&number, bytes + offset, sizeof number);
    return number;
}

#endif
