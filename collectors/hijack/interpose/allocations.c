#include "allocations.h"

#include "../work.h"
#include "locks.h"

static void *allocations;

void keep_allocation(struct allocation allocation) {
    HOLD(tables_lock);
    struct span span = allocation.span;
    struct allocation *kept = add_span(&allocations, (void *)span.start, span.bytes, sizeof *kept);
    if (kept) *kept = allocation;
}

bool take_allocation(const void *address, struct allocation *taken) {
    HOLD(tables_lock);
    struct allocation *kept = span_at(&allocations, address);
    if (!kept || kept->span.start != (uintptr_t)address) return false;
    *taken = *kept;
    remove_span(&allocations, kept);
    return true;
}

bool is_device_memory(const void *address) {
    HOLD(tables_lock);
    const struct allocation *kept = span_at(&allocations, address);
    return kept && kept->pool != POOL_PINNED;
}

void record_allocation(struct optap_call *call, enum optap_memory_event event, struct allocation allocation) {
    static const char *const pool_names[] = {"device", "pinned", "managed", "mapped"};
    if (!call->recording) return;
    optap_record_memory(&(struct optap_memory_record){
        .op = optap_call_origin(call).op,
        /* So that an address is always freed before another thread is seen to get it. */
        .start_ns = event == OPTAP_MEMORY_EVENT_FREE ? call->start_ns : call->end_ns,
        .address = allocation.span.start,
        .bytes = (int64_t)allocation.span.bytes,
        .allocator = optap_intern_constant(pool_names[allocation.pool]),
        .device = allocation.device,
        .event = (uint8_t)event,
    });
}
