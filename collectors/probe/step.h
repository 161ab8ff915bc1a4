/* What a framework tells of a program's loop. ring/steps.py works out the steps from it, and mirrors these numbers. */
#pragma once

#include "optap.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An event is stored as a step whose `detail` is one of these, and so none of optap_step_source. */
enum optap_loop_event {
    OPTAP_LOOP_STEPPED = 16,     /* an optimizer has stepped */
    OPTAP_LOOP_STEPPED_ALONE,    /* and the program has no other */
    OPTAP_LOOP_OPTIMIZER_GONE,   /* with no object_id: all of them */
    OPTAP_LOOP_FETCH,            /* a loader is asked for a batch */
    OPTAP_LOOP_LOADER_EXHAUSTED, /* it had none */
    OPTAP_LOOP_LOADER_GONE,
    OPTAP_LOOP_REQUEST, /* this thread begins to generate a sequence */
    OPTAP_LOOP_TOKEN,   /* its object_id is the sequence's length now */
    OPTAP_LOOP_OPTIMIZER_MADE,
    OPTAP_LOOP_FETCH_BY_CALL, /* by the program's next(), and not by its for loop */
    OPTAP_LOOP_ONE_LOOP,      /* each optimizer steps at one place in the same loop, so a repeat is a new iteration */
    OPTAP_LOOP_PROMPT,        /* its object_id: batch size << 48 | the prompt's length << 24 | the sequence's length */
};

/* The most that the program has done since the last event. */
enum optap_loop_work { OPTAP_WORK_NONE, OPTAP_WORK_INFERENCE, OPTAP_WORK_FORWARD, OPTAP_WORK_BACKWARD };

/* `object_id` tells optimizers, and loaders, apart. Events are recorded during a pause too, which keeps step numbers
 * true, and no longer once the process has called optap_step. */
OPTAP_EXPORT void optap_note_loop(enum optap_loop_event event, uint64_t object_id, enum optap_loop_work work);

/* Under a budget, the `detail` of a step that is really a window of its process. Its `value` is 1 as it opens. */
#define OPTAP_WINDOW_EDGE 15

/* Of these, a process's steps come from the highest that it has. */
enum optap_turn_source { OPTAP_TURN_LOADER, OPTAP_TURN_SERVING, OPTAP_TURN_OPTIMIZER, OPTAP_TURN_EXPLICIT };

/* A step may begin here, so under a budget recording may start or stop. Returns the time at which it begins. */
OPTAP_EXPORT int64_t optap_take_turn(enum optap_turn_source source, uint64_t taker, bool ends_one);

/* Samples the host's heap, however recently that was done. */
OPTAP_EXPORT void optap_sample_heap(void);

/* Has a framework sample its own memory wherever a step may end. */
OPTAP_EXPORT void optap_sample_between_steps(void (*sample)(void));

#ifdef __cplusplus
}
#endif
