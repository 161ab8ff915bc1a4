/* The ring itself: many writers, one reader, no locks. */
#include <errno.h>

#include "recorder.h"

#define NAP_NS 200000
#define LIVENESS_INTERVAL_NS 100000000

/* Waiting earns its patience back at one part in this many, which caps the slowdown at a tenth. */
#define PATIENCE_REFILL 10

static bool spend_patience(struct recorder *recorder, int64_t now) {
    int64_t rested = now - LOAD(recorder->control->patience_ns) * PATIENCE_REFILL;
    int64_t spent_until = LOAD(recorder->patience_spent_until_ns);
    if (spent_until < rested || spent_until == 0) spent_until = rested;
    if (spent_until >= now) return false;
    nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    /* Threads that nap together overwrite each other here, and so are charged once. */
    STORE(recorder->patience_spent_until_ns, spent_until + (optap_now() - now) * PATIENCE_REFILL);
    return true;
}

bool optap_wait_for_room(struct recorder *recorder, uint32_t slots) {
    if (slots > recorder->capacity || !LOAD(recorder->control->recording)) return false;
    int program_errno = errno;
    int64_t now = optap_now();
    if (now >= LOAD(recorder->next_liveness_check_ns)) {
        STORE(recorder->next_liveness_check_ns, now + LIVENESS_INTERVAL_NS);
        if (!optap_collector_alive(recorder->directory)) STORE(recorder->control->recording, 0);
    }
    bool waited = spend_patience(recorder, now);
    errno = program_errno;
    return waited;
}

static const struct optap_slot *whole_slot(const struct optap_ring *ring, uint64_t position) {
    const struct optap_slot *slot = &ring->slots[position & (ring->capacity - 1)];
    return ACQUIRE(slot->lap) == optap_lap(position, ring->capacity) ? slot : NULL;
}

size_t optap_take(struct optap_ring *ring, struct optap_slot *out, size_t limit, bool abandoned, uint64_t *torn) {
    uint64_t position = LOAD(ring->tail), head = LOAD(ring->head);
    if (head - position > ring->capacity) head = position + ring->capacity; /* the program scribbled on it */
    size_t taken = 0, record_start = 0;
    bool inside_torn_record = false;
    for (; position < head; position++) {
        const struct optap_slot *slot = whole_slot(ring, position);
        if (!slot) {
            if (!abandoned) break;
            *torn += !inside_torn_record;
            inside_torn_record = true;
            continue;
        }
        if (slot->kind != OPTAP_CONTINUATION) {
            inside_torn_record = false;
            record_start = taken;
        } else if (inside_torn_record) {
            continue;
        }
        if (taken == limit) {
            position -= taken - record_start;
            taken = record_start;
            break;
        }
        out[taken++] = *slot;
    }
    RELEASE(ring->tail, position);
    return taken;
}
