/* The core's side of work that an op hands to another thread. */
#ifndef OPTAP_HANDOVER_H
#define OPTAP_HANDOVER_H

#include "recorder.h"

extern optap_handover_finder *optap_find_handover;

static inline bool find_handover(struct optap_handover *handover) {
    optap_handover_finder *finder = ACQUIRE(optap_find_handover);
    return finder && live_control() && finder(handover);
}

#endif
