/* What the files of the OpenCL layer share. */
#pragma once

#include <errno.h>
#include <pthread.h>

#include "../clock.h"
#include "../work.h"
#include "api.h"
#include "memory_calls.h"
#include "signature.h"

/* ---- state.c ---- */

/* The next layer down, or the loader's way into the driver. */
extern struct functions {
#define FUNCTION(slot, type, name, parameters) type (*name)(PARAMETERS(parameters));
#include "functions.h"
} next;

/* Guards the layer's tables. A driver may run the program's callbacks, and so the hooks, under locks of
 * its own: never call the driver or the probe core while holding this. */
extern pthread_mutex_t tables_lock;

/* Answers a clGet*Info question as a driver would. */
cl_int give_answer(const void *value, size_t size, size_t room, void *answer, size_t *answer_size);

#define ASK(function, object, question, variable) \
    (next.function(object, question, sizeof(variable), &(variable), NULL) == CL_SUCCESS)

#define KEEPING_ERRNO(...)         \
    do {                           \
        int program_errno = errno; \
        __VA_ARGS__;               \
        errno = program_errno;     \
    } while (0)

/* A call inside another comes from a driver that is built on its own API, or from a callback of the
 * program. It gets no row. Its work is still recorded, unless it is the outer call's work passed on. */
struct call {
    optap_scope *scope;
    struct call *outer;
    const void *output; /* where its event or status goes, by which a call that is passed on is known */
};

extern __thread struct call *current_call;

static inline void begin_call(struct call *call, const char *name, bool recording, const void *output) {
    *call = (struct call){.outer = current_call, .output = output};
    current_call = call;
    if (!call->outer && recording) call->scope = optap_begin_call(optap_intern_constant(name));
}

static inline void end_call(struct call *call, cl_int status) {
    optap_end_call(call->scope, status);
    current_call = call->outer;
}

static inline void end_call_at(struct call *call, cl_int status, int64_t end_ns) {
    optap_end_call_at(call->scope, status, end_ns);
    current_call = call->outer;
}

#define WITH_STATUS                \
    cl_int own_error = CL_SUCCESS; \
    if (!error) error = &own_error

#define BEGIN_CALL(name, output) \
    struct call call;            \
    begin_call(&call, #name, optap_recording(), output)

/* ---- hooks.c, queues.c and memory.c ---- */

#define USED(...)
#define FUNCTION(slot, type, name, parameters) type hook_##name(PARAMETERS(parameters));
#include "functions.h"

/* ---- waits.c ---- */

/* A call that may wait, as it was while it was open. Its `call` is 0 if it has no row. */
struct waiter {
    uint64_t op, call;
    int64_t start_ns;
};

static inline struct waiter waiter_of(const struct call *call) {
    if (!call->scope) return (struct waiter){0, 0, 0};
    struct optap_origin origin = optap_current_origin(call->scope);
    return (struct waiter){origin.op, origin.call, optap_start_of(call->scope)};
}

/* For calls that succeeded. With no queue, it is the host that waits. `made` is the program's new event, or NULL. */
void note_finish(struct waiter waiter, cl_command_queue queue);
void note_events(struct waiter waiter, cl_command_queue queue, cl_uint count, const cl_event *waits, const cl_event *made);

/* ---- watch.c ---- */

typedef void (*dispatch_entry)(void);

/* Puts the notes for the host-memory checks in front of these hooks. */
void watch_memory(dispatch_entry *hooks);

/* ---- devices.c ---- */

/* Never freed. Sub-devices count as the device they are part of. */
struct device {
    struct device *older;
    cl_device_id handle;
    optap_device id;
    enum optap_engine engine;
    uint32_t declared_generation;
    struct optap_clock clock; /* only a sweep uses it */
};

struct device *find_device(cl_device_id handle);    /* NULL if the driver cannot describe it */
struct device *first_device_of(cl_context context); /* likewise */
void declare_device(struct device *device);

/* ---- queues.c ---- */

/* What a command needs to know of its queue. A copy, since it may outlive the queue. */
struct stream {
    struct device *device;
    uint32_t number;
    bool in_order;
    bool profiled;
};

bool find_stream(cl_command_queue handle, struct stream *stream);
bool has_hidden_profiling(cl_command_queue handle);

/* ---- work.c ---- */

/* Each fills in a work that is blank but for its origin. */
void as_kernel(struct optap_work *work, cl_kernel kernel, cl_uint dimensions, const size_t *global,
               const size_t *local);
void as_transfer(struct optap_work *work, enum optap_direction direction, int64_t bytes);
void as_map(struct optap_work *work, cl_mem object, const void *pointer, cl_bitfield flags, int64_t bytes);
void as_unmap(struct optap_work *work, cl_mem object, const void *pointer);
void as_migration(struct optap_work *work, cl_bitfield flags, int64_t bytes);
void as_svm_copy(struct optap_work *work, const void *target, const void *source, int64_t bytes);

void record_work(struct optap_work *work, const struct stream *stream, enum optap_timing timing, int64_t start_ns,
                 int64_t duration_ns);

/* ---- memory.c ---- */

void track_object(cl_context context, cl_mem object);
void forget_svm(cl_uint count, void **pointers);

/* Sizes are -1 when unknown. */
int64_t volume(const size_t region[3]);
int64_t image_bytes(cl_mem image, const size_t region[3]);
int64_t objects_bytes(cl_uint count, const cl_mem *objects);
int64_t svm_ranges_bytes(cl_uint count, const void **pointers, const size_t *sizes);
int64_t svm_bytes(const void *pointer); /* of the whole allocation around it */

/* ---- pending.c ---- */

struct command {
    struct command *later;
    cl_event event; /* the layer owns one reference */
    struct stream stream;
    uint32_t generation;
    int64_t called_ns, returned_ns; /* around the call that enqueued it */
    bool timed;
    cl_ulong start, end; /* on the device's clock, if timed */
    struct optap_work work;
};

/* Copies the command, and records it once its event is complete. */
void await_command(const struct command *command);

/* A sweep records the commands that have ended, and lets go of their events. */
void sweep_after_wait(void);
void sweep_if_free(void);
cl_int count_event_references(cl_event event, size_t room, void *answer, size_t *answer_size);
void sweep_everything(void);
void stop_watching(void);
void forget_commands_after_fork(void);

/* ---- timing.c ---- */

/* Where the last recorded command of a queue ended, on both clocks. */
struct progress {
    uint64_t device_ns;
    int64_t host_ns;
};

#define MAX_BATCH 64

/* For a command that has ended. Returns `timed`, which is false if it failed or its driver does not tell. */
bool read_times(struct command *command);

/* Takes complete commands of one queue, whose times have been read. */
void record_batch(struct command *const *commands, size_t count, struct progress *progress);
