/* The rows of `memory`. A free names no size or device, so each live allocation is kept. */
#pragma once

#include "../spans.h"
#include "hook.h"

enum pool { POOL_DEVICE, POOL_PINNED, POOL_MANAGED, POOL_MAPPED };

#define UNKNOWN_BYTES UINT64_MAX /* -1 in a row */

struct allocation {
    struct span span;
    enum pool pool;
    optap_device device;
};

static inline struct allocation allocation_at(const void *address, uint64_t bytes, enum pool pool,
                                              optap_device device) {
    return (struct allocation){{(uintptr_t)address, bytes}, pool, pool == POOL_PINNED ? OPTAP_HOST : device};
}

static inline enum optap_space space_of(enum pool pool) {
    return pool == POOL_PINNED ? OPTAP_SPACE_HOST : OPTAP_SPACE_DEVICE;
}

void keep_allocation(struct allocation allocation);

/* Call before the free, after which the address may be another thread's, and keep it again if the free fails. */
bool take_allocation(const void *address, struct allocation *taken);

bool is_device_memory(const void *address);

/* After forwarding. */
void record_allocation(struct optap_call *call, enum optap_memory_event event, struct allocation allocation);
