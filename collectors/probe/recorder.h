/* State shared by the files of the probe core. */
#pragma once

#include <string.h>

#include "shared.h"

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)
#define STORE(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELAXED)
#define ACQUIRE(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define RELEASE(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELEASE)
#define FETCH_ADD(field, value) __atomic_fetch_add(&(field), value, __ATOMIC_RELAXED)
#define SWAP_IF(field, expected, value) \
    __atomic_compare_exchange_n(&(field), expected, value, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

#define TEXT_ENTRIES (1u << 17)
#define RECENT_TEXTS (1u << 10) /* further entries, after those */
#define STEP_SOURCES 3
#define MAX_DEVICES 256

struct text_entry {
    uint64_t check; /* hash ^ id, so that a half-updated entry matches nothing */
    uint64_t id;
};

/* One attachment of one process to one session. Never freed: another thread may still hold it. */
struct recorder {
    struct optap_control *control;
    struct optap_ring *ring;
    uint32_t capacity; /* zero when no ring could be made: everything is counted as dropped */
    uint32_t generation;
    char *address;
    struct text_entry *texts;
    uint32_t next_text;
    uint32_t next_home;
    int64_t patience_spent_until_ns;
    int64_t last_wait_ns;
    uint64_t last_wait_tail;
    uint64_t burst_slots; /* taken by the collector since this process began to wait for room */
    int64_t next_liveness_check_ns;
    int64_t step_start_ns[STEP_SOURCES]; /* by source, as are the next two */
    uint32_t step_window[STEP_SOURCES];
    int64_t next_step[STEP_SOURCES];
    int64_t next_heap_sample_ns;
    uint32_t devices[MAX_DEVICES]; /* each declared device plus one */
};

extern struct recorder *optap_active;
struct recorder *optap_open_recorder(void);

struct optap_control *optap_open_control(const char *address);
bool optap_collector_alive(const char *address);
/* Makes a ring and hands it to the collector, or returns NULL with errno. */
struct optap_ring *optap_create_ring(const char *address, uint32_t slots, int32_t rank, bool worker);

static inline size_t ring_bytes(uint32_t slots) { return sizeof(struct optap_ring) + slots * sizeof(struct optap_slot); }

/* NULL when there is no session. */
static inline struct recorder *current_recorder(void) {
    struct recorder *recorder = ACQUIRE(optap_active);
    if (!LIKELY(recorder) && !(recorder = optap_open_recorder())) return NULL;
    return LOAD(recorder->control->recording) ? recorder : NULL;
}

/* For asking about the session without making a ring. NULL when there is none. */
struct optap_control *optap_map_control(void);

static inline struct optap_control *live_control(void) {
    struct recorder *recorder = ACQUIRE(optap_active);
    struct optap_control *control = LIKELY(recorder) ? recorder->control : optap_map_control();
    return control && LOAD(control->recording) ? control : NULL;
}

/* The count of switches that this process's followers have caught up with, or zero if it has none. */
extern uint32_t optap_followed;

/* Stands for that count while the process's own steps say whether it records. Otherwise zero. */
extern uint32_t optap_held;

/* Has this process record, or not, from now until a time at the latest. Returns a time on the unrecorded side of any
 * change, so that what the change costs falls in the recorded step. */
int64_t optap_hold_switch(struct recorder *recorder, bool recording, int64_t until_ns);

/* Names the window that this process is recording, or else is_paused. */
static inline uint32_t current_window(struct optap_control *control) {
    uint32_t switches = ACQUIRE(control->switches);
    if (LIKELY(!switches)) return 0;
    uint32_t followed = ACQUIRE(optap_followed), held = ACQUIRE(optap_held);
    if (held) return held;
    return !followed || followed == switches ? switches : 1;
}

/* NULL during a pause too, so that a process which is never recorded gets no ring. */
static inline struct recorder *recording_recorder(void) {
    struct optap_control *control = live_control();
    return control && !is_paused(current_window(control)) ? current_recorder() : NULL;
}

/* For work that an op hands to another thread. */
extern optap_handover_finder *optap_find_handover;

static inline bool find_handover(struct optap_handover *handover) {
    optap_handover_finder *finder = ACQUIRE(optap_find_handover);
    return finder && live_control() && finder(handover);
}

static inline uint64_t hash_bytes(const char *bytes, size_t length) {
    uint64_t hash = optap_hash_step(0, length), word = 0;
    if (length < sizeof word) {
        for (size_t i = 0; i < length; i++) word = word << 8 | (unsigned char)bytes[i];
        return optap_hash_step(hash, word);
    }
    const char *last = bytes + length - sizeof word;
    for (; bytes < last; bytes += sizeof word) {
        memcpy(&word, bytes, sizeof word);
        hash = optap_hash_step(hash, word);
    }
    memcpy(&word, last, sizeof word);
    return optap_hash_step(hash, word);
}

static inline void count_dropped(struct recorder *recorder) { FETCH_ADD(recorder->control->dropped, 1); }

/* Texts and devices may use the ring's last eighth, since other records mean nothing without them. */
enum priority { ORDINARY, DEFINITION };

bool optap_wait_for_room(struct recorder *recorder, uint32_t slots);
void optap_grow_or_wrap(struct recorder *recorder, uint64_t position, uint64_t tail, uint32_t usable);

static inline bool reserve(struct recorder *recorder, uint32_t slots, enum priority priority, uint64_t *position) {
    struct optap_ring *ring = recorder->ring;
    uint32_t capacity = recorder->capacity;
    for (;;) {
        uint64_t tail = ACQUIRE(ring->tail);
        uint32_t usable = LOAD(ring->usable);
        *position = LOAD(ring->head);
        if (!LIKELY(*position + slots - tail <= capacity - (priority == DEFINITION ? 0 : usable / 8))) {
            if (!optap_wait_for_room(recorder, slots)) return false;
        } else if (!LIKELY(usable == capacity || (*position & (capacity - 1)) + slots < usable)) {
            if (slots >= usable) return false; /* only the zeros that replace a retired ring are so small */
            optap_grow_or_wrap(recorder, *position, tail, usable);
        } else if (LIKELY(SWAP_IF(ring->head, position, *position + slots))) {
            return true;
        }
    }
}

static inline struct optap_slot *slot_at(struct recorder *recorder, uint64_t position) {
    return &recorder->ring->slots[position & (recorder->capacity - 1)];
}

static inline void commit(struct recorder *recorder, uint64_t position, unsigned kind, uint32_t tid) {
    struct optap_slot *slot = slot_at(recorder, position);
    slot->kind = (uint8_t)kind;
    slot->tid = tid;
    RELEASE(slot->lap, optap_lap(position, recorder->capacity));
}

static inline uint32_t slots_for(size_t bytes) {
    return (uint32_t)((bytes + OPTAP_PAYLOAD_BYTES - 1) / OPTAP_PAYLOAD_BYTES);
}

/* Inline, since for a record of known size the loop and its copies become a few stores. */
static inline __attribute__((always_inline)) bool optap_append(struct recorder *recorder, enum optap_kind kind,
                                                               enum priority priority, const void *record,
                                                               size_t bytes) {
    uint32_t slots = slots_for(bytes);
    uint64_t position;
    if (!reserve(recorder, slots, priority, &position)) return false;
    /* Back to front, so that a whole first slot vouches for the rest. */
#pragma GCC unroll 3
    for (uint32_t i = slots; i-- > 0;) {
        size_t offset = (size_t)i * OPTAP_PAYLOAD_BYTES;
        memcpy(slot_at(recorder, position + i)->bytes, (const char *)record + offset, bytes - offset);
        commit(recorder, position + i, i ? OPTAP_CONTINUATION : kind, 0);
        bytes = offset;
    }
    return true;
}
