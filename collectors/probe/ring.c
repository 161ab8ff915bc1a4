/* The ring itself: many writers, one reader, no locks. */
#include <errno.h>

#include "recorder.h"

#define SHORTEST_NAP_NS 200000
#define LONGEST_NAP_NS 10000000
#define LIVENESS_INTERVAL_NS 100000000

/* Waiting earns its patience back at one part in this many, which caps the slowdown at a tenth. */
#define PATIENCE_REFILL 10

/* A ring that the pool keeps small must not drop a burst that it would have held at full size. So until that much has
 * gone through it, waiting costs no patience, provided that the collector is at work. */
static bool waits_for_free(struct recorder *recorder, int64_t now, int64_t rested) {
    uint64_t tail = LOAD(recorder->ring->tail), usable = LOAD(recorder->ring->usable);
    if (LOAD(recorder->last_wait_ns) < rested) STORE(recorder->burst_slots, 0);
    STORE(recorder->last_wait_ns, now);
    uint64_t taken = tail - __atomic_exchange_n(&recorder->last_wait_tail, tail, __ATOMIC_RELAXED);
    FETCH_ADD(recorder->burst_slots, taken < usable ? taken : usable);
    return LOAD(recorder->burst_slots) + usable < recorder->capacity && now < LOAD(recorder->control->at_work_until_ns);
}

static bool spend_patience(struct recorder *recorder, int64_t now) {
    int64_t rested = now - LOAD(recorder->control->patience_ns) * PATIENCE_REFILL;
    int64_t spent_until = LOAD(recorder->patience_spent_until_ns);
    if (spent_until < rested || spent_until == 0) spent_until = rested;
    if (waits_for_free(recorder, now, rested)) {
        nanosleep(&(struct timespec){.tv_nsec = LONGEST_NAP_NS}, NULL);
        return true;
    }
    if (spent_until >= now) return false;
    /* Naps grow with the wait, or many waiting processes would take the cores from the collector. */
    int64_t nap_ns = SHORTEST_NAP_NS + (spent_until - rested) / PATIENCE_REFILL / 8;
    nanosleep(&(struct timespec){.tv_nsec = nap_ns < LONGEST_NAP_NS ? nap_ns : LONGEST_NAP_NS}, NULL);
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
        if (!optap_collector_alive(recorder->address)) STORE(recorder->control->recording, 0);
    }
    bool waited = spend_patience(recorder, now);
    errno = program_errno;
    return waited;
}

/* Half of the pool goes to whichever rings ask first. The rest is for those that the collector is behind on, and
 * each doubling must leave four times as much as it takes, so that small rings can grow after large ones cannot. */
static bool grow(struct recorder *recorder, uint32_t usable, bool pressed) {
    struct optap_control *control = recorder->control;
    int64_t half = LOAD(control->pool_slots) / 2, kept = pressed && 4 * (int64_t)usable < half ? 4 * (int64_t)usable : half;
    bool granted = FETCH_ADD(control->spare_slots, -(int64_t)usable) - usable >= kept;
    uint32_t expected = usable;
    if (!granted || !SWAP_IF(recorder->ring->usable, &expected, 2 * usable)) FETCH_ADD(control->spare_slots, usable);
    return granted;
}

/* At the end of the slots that a ring may use. Another thread may get there first, so the caller looks again. */
void optap_grow_or_wrap(struct recorder *recorder, uint64_t position, uint64_t tail, uint32_t usable) {
    if (grow(recorder, usable, position - tail > usable / 2) || LOAD(recorder->ring->usable) != usable) return;
    uint64_t expected = position;
    if (SWAP_IF(recorder->ring->head, &expected, (position | (recorder->capacity - 1)) + 1))
        commit(recorder, position, OPTAP_END_OF_LAP, 0);
}

void optap_release(struct optap_control *control, const struct optap_ring *ring) {
    uint32_t usable = LOAD(ring->usable);
    if (usable > OPTAP_FIRST_SLOTS) FETCH_ADD(control->spare_slots, usable - OPTAP_FIRST_SLOTS);
}

static const struct optap_slot *whole_slot(const struct optap_ring *ring, uint64_t position) {
    const struct optap_slot *slot = &ring->slots[position & (ring->capacity - 1)];
    return ACQUIRE(slot->lap) == optap_lap(position, ring->capacity) ? slot : NULL;
}

size_t optap_take(struct optap_ring *ring, struct optap_slot *out, size_t limit, bool abandoned, uint64_t *torn) {
    uint64_t position = LOAD(ring->tail), head = LOAD(ring->head);
    uint64_t longest = 2 * (uint64_t)ring->capacity; /* with the unused end of a lap */
    if (head - position > longest) head = position + longest; /* the program scribbled on it */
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
        if (slot->kind == OPTAP_END_OF_LAP) {
            position |= ring->capacity - 1;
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
