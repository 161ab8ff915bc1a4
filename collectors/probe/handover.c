/* Work that an op hands to another thread. */
#include "recorder.h"

static __thread bool mstx_muted;

bool optap_hand_over(struct optap_handover *handover) {
    if (!recording_recorder()) return false;
    *handover = (struct optap_handover){optap_current_origin(NULL), mstx_muted};
    return handover->origin.op != 0;
}

void optap_find_handovers_with(optap_handover_finder *finder) { RELEASE(optap_find_handover, finder); }

bool optap_works_for_op(void) {
    struct optap_handover handover;
    return find_handover(&handover);
}

void optap_mute_mstx(bool muted) { mstx_muted = muted; }

bool optap_mstx_muted(void) {
    struct optap_handover handover;
    return mstx_muted || (find_handover(&handover) && handover.mstx_muted);
}
