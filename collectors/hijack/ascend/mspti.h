/* What the files about msPTI, CANN's activity library, share. */
#pragma once

#include "tasks.h"

enum { KIND_KERNEL = 2, KIND_CORRELATION = 8, KIND_COMMUNICATION = 9 };

/* ---- mspti_library.c ---- */

/* False if there is none that can be used. */
bool load_mspti(void);

/* Has `may_destroy` called before each of msPTI's static objects is destroyed, which it can forbid. */
void guard_mspti_destructors(bool (*may_destroy)(void));

/* ---- mspti_flush.c ---- */

extern pthread_mutex_t mspti_lock; /* held across each call that starts, flushes or stops */
extern struct mspti {
    enum { UNTRIED, RUNNING, OFF } phase;
    void *subscriber;
    bool reading; /* from the start until the end of stopping */
} mspti;

/* With the lock held. */
int enable_activity(int kind);
void unsubscribe_mspti(void);
bool stop_mspti(bool exiting); /* returns whether it was running */

/* ---- mspti_records.c ---- */

bool open_launch_table(void);
void read_records(uint8_t *buffer, size_t used);

void doubt_later_launches(void);
uint64_t count_owed(void);
bool graph_kernels_may_come(void);

/* Whether nothing has been reported since a kernel was seen to end, at least `patience_ns` ago. */
bool is_silent(int64_t patience_ns);

/* Gives their rows to the launches that events have timed and msPTI has not. */
void deliver_finished(void);

/* Takes no more records, and gives every launch the best times it has. At exit, one that may still be running on a
 * device that does report is left owed. */
void close_launch_table(bool exiting);
