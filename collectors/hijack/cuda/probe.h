/* What the files of the CUDA probe share. */
#pragma once

#include <semaphore.h>

#include "../work.h"
#include "cupti_abi.h"

#define DECLARE_POINTER(name, parameters) int(*name) parameters;

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Each parameter of a call takes one word. Places count from 1, and zero is for a parameter that it lacks. */
static inline uint64_t word_at(const void *parameters, unsigned place) {
    return parameters && place ? ((const uint64_t *)parameters)[place - 1] : 0;
}

static inline int status_of(const struct api_call *call) { return call->result ? *(const int *)call->result : 0; }

/* library.c */
extern struct nvidia {
    CUPTI_FUNCTIONS(DECLARE_POINTER)
    SHARING_FUNCTIONS(DECLARE_POINTER)
    DRIVER_FUNCTIONS(DECLARE_POINTER)
    uint32_t version;
    bool can_share;
    void *subscriber; /* the latest, which buffers that come back late still need */
    bool shared;      /* whether that is one of several */
} nvidia;
extern _Atomic bool subscribed;

/* Finds a CUPTI that works with this driver and subscribes to it: alone, unless it must share. On false it has told
 * the user why. */
bool subscribe_to_cupti(callback_function *callback, bool must_share);
const char *describe_result(int result);
void note_fatal_error(const struct state_event *error); /* may be called from within CUPTI */

/* calls.c */
callback_function on_callback;
void follow_resources(void);
void enable_callbacks(void);
/* Not while a recorded call is open, since its end would go unseen. Returns whether it did. */
bool try_to_disable_callbacks(void);
void wait_for_devices(void);

/* contexts.c */
void note_context(void *context);
void note_new_context(void *context);
void declare_new_devices(void);
void forget_context(void *context);
void forget_contexts(void);
void synchronize_contexts(void);
/* Declares it if need be, without calling the driver. */
optap_device gpu(uint32_t ordinal);
struct optap_queue_record queue_of_context(void *context);
struct optap_queue_record queue_of_stream(void *current_context, void *stream, bool per_thread);
#define UNKNOWN_QUEUE ((struct optap_queue_record){.stream = -1})

/* syncs.c: around a thread's outermost call, whose scope is NULL in a pause. */
void learn_sync_function(int domain, uint32_t id, const char *name);
void note_sync_entry(int domain, uint32_t id, const struct api_call *call);
void note_sync_exit(int domain, uint32_t id, const struct api_call *call, const optap_scope *scope, int64_t end_ns);
void forget_events(void);
/* For a capture that began before the callbacks were on. */
void note_captured_launch(void);
bool is_capturing(void);

/* launchers.c */
void note_launching_thread(void);
int64_t other_launchers_cpu_ns(void);

/* graphs.c */
void note_captured_node(void *node);
void note_cloned_node(void *node, void *original);
uint64_t capture_op_of(uint64_t node_id);
void forget_graphs(void);

/* memory_calls.c: notes for the host-memory checks, around a thread's outermost call. */
void learn_memory_function(int domain, uint32_t id, const char *name);
void note_memory_entry(int domain, uint32_t id, const struct api_call *call);
void note_memory_exit(int domain, uint32_t id, const struct api_call *call, bool captured);

/* origins.c: who asked for the work that CUPTI reports later under a correlation id. */
enum debt {
    OWES_NOTHING,
    MAY_OWE, /* a copy, fill or graph launch: it has no record if it had nothing to do */
    OWES_KERNEL,
};
void remember_origin(uint32_t correlation, const struct optap_origin *origin, enum debt debt);
/* After a last flush, when silence can only mean that there was nothing to report. */
void forgive_possible_debts(void);
struct optap_origin claim_origin(uint32_t correlation);
/* Leaves the debt as it is. */
struct optap_origin find_origin(uint32_t correlation);
bool kernels_are_owed(void);
void forget_origins(void);

/* activities.c: `offset_ns` takes CUPTI's times to the session's clock. */
void prepare_records(void);
void record_activity(const void *activity, int64_t offset_ns);

/* buffers.c */
extern sem_t flush_now; /* posted when too many buffers are out, to wake the flushing thread */
int prepare_activities(void);
void enable_activities(void);
void disable_activities(void);
void flush_activities(uint32_t flags);
/* Turns activities off while too many buffers are out, and on again afterwards. */
void limit_buffers(void);
/* What a call owes, given the activities that are on. */
enum debt debt_of(bool launches_kernel);
void restore_default_clock(void);
