/* What the files of the simulated runtime share.
 *
 * Work takes effect when it is enqueued, which is one of the orders a device could choose. Only its time is
 * asynchronous: a stream is the moment it next falls idle, and waiting for it sleeps until then. */
#pragma once

#include <stdbool.h>

#include "../../hijack/spans.h"
#include "include/optap_simulator.h"
#include "include/runtime/rt.h"

/* The catalog's entry. Rates are per nanosecond. */
struct model {
    char name[64]; /* empty when the library was loaded without optap */
    int cores, vector_cores, max_events;
    double memory_bytes, flops_rate, memory_rate, host_rate, launch_ns, dsa_rate;
    int64_t booted_ns;
};

const struct model *model(void);

/* One lock guards all state. LOCKED holds it to the end of the block. */
int lock_state(void);
void unlock_state(int *unused);
#define LOCKED int state_lock __attribute__((cleanup(unlock_state))) = lock_state()

/* Handles are checked before they are followed, so that a stale one is an error code and not a crash. */
enum handle_type { CONTEXT = 1, STREAM, EVENT, BINARY, FUNCTION, ARGUMENTS };
void *create_handle(enum handle_type type, size_t bytes); /* zeroed */
void *find_handle(enum handle_type type, const void *handle);
void destroy_handle(void *handle);

struct stream {
    struct context *context;
    struct stream *next; /* in its context */
    int32_t id, priority;
    uint32_t flags;
    int64_t idle_at_ns;
};

struct context {
    struct stream *streams, *default_stream;
};

/* ---- scheduler.c ---- */

extern __thread struct context *selected_context; /* which another thread may have destroyed since */

static inline int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

/* These need the lock. */
struct context *current_context(void);
struct stream *create_stream(struct context *context);
rtError_t find_stream(rtStream_t handle, struct stream **stream);
int64_t context_idle_at(const struct context *context);

/* Puts a task after the stream's others, or with no stream starts it now. Returns its end. Needs the lock. */
int64_t schedule(struct stream *stream, double work_ns);

/* Returns false if the timeout came first; a negative one never does. */
bool wait_until(int64_t moment_ns, int32_t timeout_ms);

rtError_t copy_stream(rtStream_t handle, struct stream *copy); /* takes the lock */

/* ---- memory.c ---- */

/* The sanitizer holds kernels to the size that was asked for. */
rtError_t allocate_on_device(void **memory, uint64_t asked_bytes, uint64_t padded_bytes);

/* These two need the lock. */
uint64_t bytes_from(uintptr_t address); /* to the end of its allocation; zero if it is not device memory */

/* For a kernel of unknown work, which may have written any of those bytes. */
uint64_t touch_bytes_behind_pointers(const void *args, size_t args_bytes);

/* ---- stream_control.c. These take the lock. ---- */

void announce_stream(rtStream_t stream, bool created);
bool await_values(rtStream_t stream, bool whole_context, int32_t timeout_ms); /* as wait_until */

/* ---- reports.c. Global memory is reported under the lock, so that the order is the true one. ---- */

void report_allocated(uint64_t address, uint64_t bytes);
void report_freed(uint64_t address);
void report_written(uint64_t address, uint64_t bytes);

struct reporting_launch {
    struct {
        uint32_t blocks, group, cube_blocks;
        char name[244];
    } header;
    uint32_t number; /* zero until its first report */
    uint32_t block;
    uintptr_t code; /* where its module is loaded */
};

void prepare_reports(struct reporting_launch *launch, const char *name, uint32_t blocks, uint32_t magic);
optapSimCost run_reporting(struct reporting_launch *launch, optapSimKernel body, const void *args, uint32_t blocks);
