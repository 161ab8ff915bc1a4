/* What the files of the CUDA probe share. */
#ifndef OPTAP_CUDA_PROBE_H
#define OPTAP_CUDA_PROBE_H

#include "../work.h"
#include "cupti_abi.h"

#define DECLARE_POINTER(name, parameters) int(*name) parameters;

/* library.c */
extern struct nvidia {
    CUPTI_FUNCTIONS(DECLARE_POINTER)
    DRIVER_FUNCTIONS(DECLARE_POINTER)
} nvidia;

/* Finds a CUPTI that works with this driver and subscribes to it. On NULL it has told the user why. */
void *subscribe_to_cupti(callback_function *callback);
const char *describe_result(int result);

/* calls.c */
callback_function on_callback;
void follow_contexts(void *subscriber);
void enable_callbacks(void *subscriber);
/* Not while a recorded call is open, since its end would go unseen. Returns whether it did. */
bool try_to_disable_callbacks(void *subscriber);
void synchronize_contexts(void);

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
bool kernels_are_owed(void);
void forget_origins(void);

/* activities.c */
int prepare_activities(void);
int enable_activities(void);
void disable_activities(void);
void flush_activities(uint32_t flags);

#endif
