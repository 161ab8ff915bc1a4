/* The ranges of NVTX and mstx, which a program starts and ends by id, on any thread. Include in one file of a probe. */
#pragma once

#include <stdio.h>

#include "optap.h"

#define OPTAP_MAX_STARTED_RANGES 4096
#define OPTAP_MAX_RANGE_NAME 8192

/* An id picks its slot, and tells a range from earlier ones in that slot. */
static struct started_range {
    uint64_t id;
    optap_scope *scope;
} started_ranges[OPTAP_MAX_STARTED_RANGES];

/* The default domain is NULL. */
static inline optap_scope *optap_begin_range_in(const char *domain, const char *message) {
    if (!optap_recording()) return NULL;
    char name[OPTAP_MAX_RANGE_NAME];
    if (domain && snprintf(name, sizeof name, "%s:%s", domain, message) > 0) message = name;
    return optap_begin_range(optap_intern_string(message));
}

static inline bool optap_swap_range_id(struct started_range *range, uint64_t old, uint64_t id) {
    return __atomic_compare_exchange_n(&range->id, &old, id, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
}

/* Returns zero, and counts the range as dropped, if too many are open. */
static inline uint64_t optap_start_range(const char *domain, const char *message) {
    static uint64_t last_id;
    for (int tried = 0; tried < OPTAP_MAX_STARTED_RANGES; tried++) {
        uint64_t id = __atomic_add_fetch(&last_id, 1, __ATOMIC_RELAXED);
        struct started_range *range = &started_ranges[id % OPTAP_MAX_STARTED_RANGES];
        if (!optap_swap_range_id(range, 0, id)) continue;
        __atomic_store_n(&range->scope, optap_begin_range_in(domain, message), __ATOMIC_RELAXED);
        return id;
    }
    optap_count_dropped(1);
    return 0;
}

/* Ignores an id that is not open. */
static inline void optap_end_range(uint64_t id) {
    struct started_range *range = &started_ranges[id % OPTAP_MAX_STARTED_RANGES];
    optap_scope *scope = __atomic_load_n(&range->scope, __ATOMIC_RELAXED);
    if (id && optap_swap_range_id(range, id, 0)) optap_end(scope);
}
