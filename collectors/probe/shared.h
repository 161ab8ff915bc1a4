/* The files that probes and the collector both map. ring/layout.py mirrors them. */
#pragma once

#include "optap.h"

#define OPTAP_RING_VERSION 2
#define OPTAP_PAYLOAD_BYTES 56
#define OPTAP_OPEN_SCOPES 8192
#define OPTAP_MIN_RING_SLOTS 64
#define OPTAP_CHOICES 54
#define OPTAP_FIRST_SLOTS 2048 /* what a ring may use without drawing on the pool; the longest record fits */
#define OPTAP_END_OF_LAP 255   /* the kind of a slot after which the ring goes on at its start */

/* A text is defined again once this many slots of newer texts have followed it, which lets the
 * collector forget old ones. */
#define OPTAP_TEXT_LIFETIME (1u << 17)

#define OPTAP_CACHE_LINE __attribute__((aligned(64)))

/* One per session and host. The collector holds an flock on it for as long as it lives. */
struct optap_control {
    uint32_t version;
    uint32_t recording;
    uint32_t ring_slots;   /* a power of two */
    uint32_t switches;     /* zero if the session cannot pause; else it counts pauses and resumptions, and is a futex */
    int64_t patience_ns;   /* the longest a process may wait for room in one burst */
    int64_t opened_ns;     /* this and closed_ns bound the latest window */
    int64_t closed_ns;
    int64_t pool_slots;    /* what all rings together may use beyond their first slots */
    int64_t at_work_until_ns; /* the collector moves this ahead as it drains */
    OPTAP_CACHE_LINE uint64_t next_id;
    uint64_t dropped;
    int64_t spare_slots; /* of the pool */
    /* The rest is for a budget: see budget.c. */
    OPTAP_CACHE_LINE uint32_t has_budget;
    uint32_t chance;           /* that a step is recorded, of 2^32 */
    uint32_t follows_up;       /* whether the steps after a slow one can be afforded */
    int64_t stepping_since_ns; /* between this and the next, steps work the switch, and the collector leaves it alone */
    int64_t stepping_until_ns;
    int64_t overdue_ns;              /* when the latest step to begin will have become unusually slow */
    uint32_t choices[OPTAP_CHOICES]; /* for the latest steps: twice the number, and one more if it is recorded */
};

struct optap_slot {
    uint16_t lap; /* written last: the slot is whole once this names the current pass over the ring */
    uint8_t kind;
    uint32_t tid;
    union {
        unsigned char bytes[OPTAP_PAYLOAD_BYTES];
        struct optap_scope_record scope;
    };
};

/* One per process. Its mapping holds an flock, which exit, exec and SIGKILL all release. */
struct optap_ring {
    uint32_t capacity;
    int32_t pid;
    int32_t rank;
    uint32_t exited;                /* exit handlers ran */
    int64_t awaited;                /* see optap_await */
    uint32_t worker;                /* see optap_note_worker */
    uint32_t forked;                /* this and the next are the watcher's: see its endings.c */
    uint32_t must_go_on;
    uint32_t timed_ops;             /* this and the next: see optap_note_callbacks */
    int64_t callbacks_fs;             /* femtoseconds, so that one op among thousands still moves the mean */
    OPTAP_CACHE_LINE uint64_t head; /* slots reserved by writers */
    uint32_t usable;                /* how many of its first slots it may use; doubles up to the capacity */
    OPTAP_CACHE_LINE uint64_t tail; /* slots taken by the collector */
    OPTAP_CACHE_LINE struct optap_slot open[OPTAP_OPEN_SCOPES];
    struct optap_slot slots[];
};

_Static_assert(sizeof(struct optap_slot) == 64, "a slot is one cache line");

/* Never zero, which is what a slot holds until its first use. */
static inline uint16_t optap_lap(uint64_t position, uint32_t capacity) {
    return (uint16_t)((position >> __builtin_ctz(capacity)) | 0x8000);
}

static inline bool is_paused(uint32_t switches) { return switches & 1; }

/* For Python: a message to the collector at this address. */
OPTAP_EXPORT void optap_post(const char *collector, const char *kind, const char *message);

/* Returns a retired ring's share to the pool. */
OPTAP_EXPORT void optap_release(struct optap_control *control, const struct optap_ring *ring);

/* The collector's side: resumes or pauses a session that began paused. */
OPTAP_EXPORT void optap_switch(struct optap_control *control, bool recording);

/* Also the collector's. Copies whole records, at most `limit` slots, and frees their place. With
 * `abandoned`, steps over records whose writer died halfway, and adds them to `torn`. */
OPTAP_EXPORT size_t optap_take(struct optap_ring *ring, struct optap_slot *out, size_t limit, bool abandoned,
                               uint64_t *torn);
