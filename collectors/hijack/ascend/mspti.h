/* What the three files about msPTI, CANN's activity library, share. */
#ifndef OPTAP_ASCEND_MSPTI_H
#define OPTAP_ASCEND_MSPTI_H

#include "tasks.h"

enum { KIND_KERNEL = 2, KIND_CORRELATION = 8, KIND_COMMUNICATION = 9 };

/* ---- mspti_library.c ---- */

/* False if there is none that can be used. */
bool load_mspti(void);

/* Has `may_destroy` called before each of msPTI's static objects is destroyed, which it can forbid. */
void guard_mspti_destructors(bool (*may_destroy)(void));

/* ---- mspti_records.c ---- */

bool open_launch_table(void);
void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records);
void take_buffer(uint8_t *buffer, size_t bytes, size_t used);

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

#endif
