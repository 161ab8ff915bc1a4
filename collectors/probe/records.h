/* The records a probe appends to its ring. ring/layout.py mirrors them, and a test compares the two.
 * Times are CLOCK_MONOTONIC nanoseconds. Zero means "none" for ids and texts, -1 for amounts. */
#pragma once

#include <stdint.h>

typedef uint32_t optap_text;   /* an interned string: see optap_intern */
typedef uint32_t optap_device; /* a device within its process: see OPTAP_DEVICE */

enum optap_kind {
    OPTAP_CONTINUATION = 1, /* a further slot of the record before it */
    OPTAP_TEXT,
    OPTAP_DEVICE_SUMMARY,
    OPTAP_OP,
    OPTAP_RANGE,
    OPTAP_CALL,
    OPTAP_STEP,
    OPTAP_KERNEL,
    OPTAP_TRANSFER,
    OPTAP_MEMORY,
    OPTAP_MSTX,
    OPTAP_MEMORY_CALL,
    OPTAP_SYNC,
    OPTAP_OVERHEAD,
    OPTAP_CAPTURE,
    OPTAP_ROW,
    OPTAP_HOLDING,
    OPTAP_FAILURE,
};

enum optap_runtime {
    OPTAP_RUNTIME_HOST,
    OPTAP_RUNTIME_CUDA,
    OPTAP_RUNTIME_HIP,
    OPTAP_RUNTIME_ASCEND,
    OPTAP_RUNTIME_OPENCL,
    OPTAP_RUNTIME_OTHER,
};

#define OPTAP_DEVICE(runtime, ordinal) ((optap_device)(runtime) << 24 | ((optap_device)(ordinal) & 0xffffff))
#define OPTAP_HOST OPTAP_DEVICE(OPTAP_RUNTIME_HOST, 0)

enum optap_engine {
    OPTAP_ENGINE_UNKNOWN,
    OPTAP_ENGINE_GPU,
    OPTAP_ENGINE_CPU,
    OPTAP_ENGINE_AI_CORE,
    OPTAP_ENGINE_AI_VECTOR,
    OPTAP_ENGINE_MIXED,
    OPTAP_ENGINE_AI_CPU,
    OPTAP_ENGINE_DSA,
    OPTAP_ENGINE_LINK,
};

enum optap_timing {
    OPTAP_TIMING_DEVICE,
    OPTAP_TIMING_EVENT,
    OPTAP_TIMING_ENQUEUE,
    OPTAP_TIMING_SIMULATED,
};

enum optap_direction {
    OPTAP_DIRECTION_UNKNOWN,
    OPTAP_DIRECTION_HOST_TO_HOST,
    OPTAP_DIRECTION_HOST_TO_DEVICE,
    OPTAP_DIRECTION_DEVICE_TO_HOST,
    OPTAP_DIRECTION_DEVICE_TO_DEVICE,
    OPTAP_DIRECTION_PEER_TO_PEER,
    OPTAP_DIRECTION_FILL,
};

enum optap_host_memory { OPTAP_HOST_MEMORY_UNKNOWN, OPTAP_HOST_MEMORY_PAGEABLE, OPTAP_HOST_MEMORY_PINNED };

/* The host waits in the first three. In the last, a stream waits for an event. */
enum optap_sync_kind { OPTAP_SYNC_KIND_DEVICE, OPTAP_SYNC_KIND_STREAM, OPTAP_SYNC_KIND_EVENT, OPTAP_SYNC_KIND_STREAM_WAIT };

enum optap_cause { OPTAP_CAUSE_OTHER, OPTAP_CAUSE_COMPILE, OPTAP_CAUSE_LAUNCH, OPTAP_CAUSE_PROFILER };

enum optap_memory_event { OPTAP_MEMORY_EVENT_ALLOC, OPTAP_MEMORY_EVENT_FREE, OPTAP_MEMORY_EVENT_SAMPLE };

enum optap_moment { OPTAP_MOMENT_INTERVAL, OPTAP_MOMENT_STEP, OPTAP_MOMENT_RISE, OPTAP_MOMENT_FAILURE };

/* What a call does with memory. Those from RETAIN to LAUNCH are noted before it is made, and followed by RETURN. */
enum optap_action {
    OPTAP_ACTION_ALLOCATE,
    OPTAP_ACTION_ADOPT, /* memory that is not checked, such as another process's, now lies here */
    OPTAP_ACTION_RETAIN,
    OPTAP_ACTION_FREE,
    OPTAP_ACTION_READ,
    OPTAP_ACTION_WRITE,
    OPTAP_ACTION_USE,
    OPTAP_ACTION_PASS, /* a word of a launch's arguments, which may be a pointer */
    OPTAP_ACTION_BIND, /* an argument that its kernel keeps for later launches */
    OPTAP_ACTION_LAUNCH,
    OPTAP_ACTION_RETURN,
    OPTAP_ACTION_EXIT,
};

/* Where a call takes an address to be. An object has a handle instead. */
enum optap_space { OPTAP_SPACE_ANY, OPTAP_SPACE_DEVICE, OPTAP_SPACE_HOST, OPTAP_SPACE_OBJECT };

enum optap_step_source { OPTAP_STEP_SOURCE_OPTIMIZER, OPTAP_STEP_SOURCE_EXPLICIT, OPTAP_STEP_SOURCE_DECODING };

/* An op, range, runtime call or step. */
struct optap_scope_record {
    uint64_t id;
    uint64_t parent; /* the innermost op around it */
    int64_t start_ns;
    int64_t duration_ns;
    int64_t children_ns;
    /* op: autograd sequence number; call: status; step: its number. Below -1, an op repeats the one around it, and
     * its sequence number is -3 - value. optap_mark_after_python adds 2^62. */
    int64_t value;
    optap_text name;
    /* op: text of "shapes\ndtypes\nvalues", then any "\nmodule\nline\nfile"; step: its source. From 16 on, the step
     * is an event of step.h, and optap_note_loop gives the other fields their meaning. */
    uint32_t detail;
};

/* What the host was doing when it asked for some device work. */
struct optap_origin {
    uint64_t op;
    uint64_t call;
    int64_t sequence; /* this, bytes and group describe the collective being issued, if any */
    int64_t bytes;
    optap_text group;
    optap_text stack; /* the names of the open ops, outermost first, as packed optap_text values */
};

/* What only some runtimes say of a kernel or transfer. It repeats from launch to launch, so it travels as a text:
 * see optap_intern_detail. Zero means unknown. */
struct optap_detail_record {
    uint64_t graph_node;
    uint64_t capture_op; /* from optap_record_capture */
    uint32_t graph;
    uint32_t context;
    uint32_t registers;
    uint32_t shared_memory_bytes; /* known wherever the registers are */
    optap_device source_device;
    optap_device destination_device;
};

struct optap_kernel_record {
    struct optap_origin origin;
    int64_t start_ns;
    int64_t duration_ns;
    int64_t stream;
    union { /* which keeps the record within two slots */
        struct {
            uint32_t grid[3]; /* in blocks; all zero when unknown */
            uint32_t block[3];
        };
        struct { /* on the DSA engine, which has no blocks */
            uint64_t seed;
            uint64_t random_count;
        };
    };
    optap_text name;
    optap_text op_type;
    optap_device device;
    uint8_t engine;
    uint8_t timing;
    uint8_t communication; /* known from the runtime; otherwise the name decides */
    uint8_t random; /* for the DSA, from the low bit: distribution:3, dtype:3, whether the seed is known, and the count */
    optap_text detail;
};

struct optap_transfer_record {
    struct optap_origin origin;
    int64_t start_ns;
    int64_t duration_ns;
    int64_t stream;
    int64_t bytes;
    optap_device device;
    uint8_t direction;
    uint8_t timing;
    uint8_t host_memory;
    optap_text detail;
};

/* A stream, or with a stream of -1 all of a context. Unknown where the device is OPTAP_HOST. */
struct optap_queue_record {
    int64_t stream;
    optap_device device;
    uint32_t context;
};

struct optap_sync_record {
    uint64_t op;
    uint64_t call;
    uint64_t awaited_call; /* the one that recorded the event */
    int64_t start_ns;
    int64_t duration_ns;
    struct optap_queue_record waiting; /* its stream is -1 where the host waits */
    struct optap_queue_record awaited;
    uint8_t kind;
};

struct optap_overhead_record {
    uint64_t op;
    uint64_t call;
    int64_t start_ns;
    int64_t duration_ns;
    optap_text name;
    uint8_t cause;
};

/* An op that put work into a graph. The collector keeps its texts for the replays, which may outlast them. */
struct optap_capture_record {
    uint64_t op;
    optap_text stack;
    optap_text inputs;
};

struct optap_row_record {
    optap_text json;
};

struct optap_memory_record {
    uint64_t op;
    int64_t start_ns;
    uint64_t address;
    int64_t bytes;
    int64_t reserved_bytes; /* samples only */
    optap_text allocator;
    optap_device device;
    uint8_t event;
    optap_text caller; /* of an allocation: see optap_find_caller in hijack/pytorch/frames.h */
};

struct optap_held_record {
    int64_t bytes;
    int64_t small_bytes;
    int64_t least_bytes;
    int64_t blocks;
};

/* What one line has allocated that is still in use. */
struct optap_holding_record {
    int64_t start_ns;
    struct optap_held_record held;
    optap_text caller;
    optap_device device;
    uint8_t moment;
};

/* An allocation that failed. */
struct optap_failure_record {
    uint64_t op;
    int64_t start_ns;
    int64_t bytes;
    int64_t allocated_bytes;
    int64_t reserved_bytes;
    optap_text stack; /* as in optap_origin */
    optap_text caller;
    optap_device device;
};

struct optap_device_record {
    int64_t memory_bytes;
    int32_t cores;
    optap_device device;
    optap_text vendor;
    optap_text name;
    optap_text target;
    optap_text enforced_name;
    optap_text uuid;
    uint8_t simulated;
};

struct optap_memory_call_record {
    int64_t start_ns;
    uint64_t address;
    uint64_t owner; /* allocate: the object that this is part of; bind, launch: the kernel */
    int64_t bytes;
    int64_t value; /* the offset in an object; bind: the argument's index; launch: how many; return: the status */
    optap_text name;
    optap_text caller; /* see callers.h */
    uint32_t tid;
    uint8_t action;
    uint8_t space;
    uint8_t runtime;
};

/* A report from inside a kernel, followed by `stored` bytes of its buffer. */
struct optap_mstx_record {
    int64_t start_ns;
    uint64_t pc;
    optap_text file;
    uint32_t line;
    optap_device device;
    uint32_t launch;
    uint32_t block;
    uint32_t interface_id;
    uint32_t length;
    uint32_t stored;
};

/* Followed by `length` bytes. */
struct optap_text_record {
    optap_text id;
    uint32_t length;
};
