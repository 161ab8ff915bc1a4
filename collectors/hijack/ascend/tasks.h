/* Device work, from the call that asks for it to its one row. */
#pragma once

#include "probe.h"

#define NO_STREAM ((void *)-1) /* the call blocks until the work is done */
#define POLL_NS 2000000

struct task {
    enum { KERNEL, TRANSFER, GRAPH, RANDOM, COLLECTIVE } kind;
    enum { UNRECORDED, BY_ENQUEUE, BY_EVENTS, BY_MSPTI, BY_SIMULATOR } timer;
    uint32_t generation;
    void *stream;
    struct event_pair *events; /* which a task that msPTI times may have as well */
    uint64_t mspti_id;
    bool is_group; /* of collectives: described before it begins, since msPTI may report many before it ends */
    bool has_turn; /* to give msPTI its id */
    struct optap_work work; /* with the enqueue's times until better ones come */
};

/* ---- tasks.c ---- */

static inline struct task transfer_task(enum optap_direction direction, uint64_t bytes) {
    return (struct task){.kind = TRANSFER, .work = {true, .transfer = {.bytes = bytes, .direction = direction}}};
}

/* Around the original. A call that fails leaves no row. */
void begin_task(struct task *task, void *stream);
void end_task(struct task *task, struct optap_call *call);

/* ---- timing.c ---- */

/* For a task whose times come later. It is owed in between, and counted as dropped if it stays so. */
void deliver_task(struct task *task, enum optap_timing timing, int64_t start_ns, int64_t duration_ns);
void deliver_as_enqueued(struct task *task);
int64_t enqueued_at(const struct task *task);

bool timing_allowed(enum optap_timing timing);

/* Repeats `count_outstanding` until it gives zero or has waited long enough. */
void wait_for_device(uint64_t (*count_outstanding)(const void *), const void *argument);

static inline void nap(void) { nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL); }

/* ---- poller.c ---- */

/* Has finished work collected in the background, for as long as there is some outstanding. */
void wake_poller(void);

/* Timing events are polled, and used again, whether or not the program has closed their library. */
void keep_runtime_loaded(void);

/* Waits for outstanding work. Also for the end of an optap.profile() block. */
OPTAP_EXPORT void optap_ascend_flush(void);

/* ---- events.c ---- */

struct selection {
    enum { EVERYWHERE, ON_DEVICE, IN_CONTEXT, ON_STREAM } scope;
    optap_device device;
    const void *handle;
};

bool begin_events(struct task *task); /* false if there is none to spare */
void mark_end(struct task *task);     /* straight after the enqueue, since a delay would count as device time */
bool end_events(struct task *task, bool enqueued); /* returns whether the poller has to read them */
bool poll_events(void); /* on the poller's thread; returns whether any are outstanding */
void read_own_events(void);

/* Delivers what finishes soon, and leaves the rest outstanding. */
void await_events(void);

/* Delivers all: what is unfinished gets its enqueue time. Closing also destroys the events. */
void settle_events(struct selection selection, bool wait);
void close_events(struct selection selection);
bool stop_using_events(void); /* returns whether any were given back */

/* Makes no further call into the runtime, and leaves unfinished work owed. */
void abandon_events(void);

/* ---- streams.c ---- */

/* Whether a launch on this stream only rewrites a task of a graph. */
bool is_updating_graph(const void *stream);

/* ---- mspti.c ---- */

void start_mspti(void);
void keep_mspti_to_one_device(void); /* before each task, recorded or not */

/* ---- mspti_flush.c ---- */

bool mspti_running(void);
bool flush_mspti(void); /* returns whether more records may come */
void await_mspti(void); /* after the events, which tell it what has finished */
void stop_mspti_at_exit(void);

/* ---- mspti_records.c ---- */

extern bool mspti_has_collectives; /* set as msPTI starts */

bool begin_mspti(struct task *task); /* returns whether its record is in doubt, so that events should time it too */
bool end_mspti(struct task *task, bool enqueued); /* returns whether too many are unreported to wait for the poller */
void keep_event_times(const struct task *task);
