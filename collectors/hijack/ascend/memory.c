/* Hooks on allocating and freeing. */
#include "allocations.h"
#include "probe.h"

static struct allocation in_pool(enum pool pool, const void *address, uint64_t bytes) {
    return allocation_at(address, bytes, pool, pool == POOL_PINNED ? OPTAP_HOST : this_device());
}

static void allocated(struct optap_call *call, enum optap_action action, const void *address, uint64_t bytes,
                      enum pool pool) {
    struct allocation allocation = in_pool(pool, address, bytes);
    keep_allocation(allocation);
    OPTAP_NOTE(&call->memory, action, space_of(pool), address, bytes);
    record_allocation(call, OPTAP_MEMORY_EVENT_ALLOC, allocation);
}

OPTAP_HOOK_FAMILY(allocate,
                  "rtMalloc rtMallocCached" ACL(aclrtMalloc) ACL(aclrtMallocAlign32) ACL(aclrtMallocCached)
                  ACL(aclrtMallocWithCfg) ACL(aclrtMallocForTaskScheduler), 0,
                  (void **memory, uint64_t bytes, word a, word b), (memory, bytes, a, b)) {
    if (OPTAP_FORWARD(memory, bytes, a, b) == 0 && memory)
        allocated(call, OPTAP_ACTION_ALLOCATE, *memory, bytes, POOL_DEVICE);
}

OPTAP_HOOK_FAMILY(allocate_pinned, "rtMallocHost" ACL(aclrtMallocHost) ACL(aclrtMallocHostWithCfg), 0,
                  (void **memory, uint64_t bytes, word a), (memory, bytes, a)) {
    if (OPTAP_FORWARD(memory, bytes, a) == 0 && memory)
        allocated(call, OPTAP_ACTION_ALLOCATE, *memory, bytes, POOL_PINNED);
}

OPTAP_HOOK_FAMILY(map, "rtMapMem" ACL(aclrtMapMem), 0, (void *memory, uint64_t bytes, word a, word b, word c),
                  (memory, bytes, a, b, c)) {
    if (OPTAP_FORWARD(memory, bytes, a, b, c) == 0) allocated(call, OPTAP_ACTION_ADOPT, memory, bytes, POOL_DEVICE);
}

OPTAP_HOOK_FAMILY(import, "rtIpcOpenMemory rtsIpcMemImportByKey" ACL(aclrtIpcMemImportByKey), 0,
                  (void **memory, word key, word flags), (memory, key, flags)) {
    if (OPTAP_FORWARD(memory, key, flags) == 0 && memory)
        OPTAP_NOTE(&call->memory, OPTAP_ACTION_ADOPT, OPTAP_SPACE_DEVICE, *memory);
}

#define RELEASE_HOOK(id, symbols, frees, pool)                                                                    \
    OPTAP_HOOK_FAMILY(id, symbols, 0, (void *memory), (memory)) {                                                 \
        struct allocation old;                                                                                    \
        bool known = take_allocation(memory, &old);                                                               \
        if (frees) OPTAP_NOTE(&call->memory, OPTAP_ACTION_FREE, space_of(pool), memory);                          \
        if (OPTAP_FORWARD(memory) == 0 && memory)                                                                 \
            record_allocation(call, OPTAP_MEMORY_EVENT_FREE, known ? old : in_pool(pool, memory, UNKNOWN_BYTES)); \
        else if (known) keep_allocation(old);                                                                     \
    }

RELEASE_HOOK(release, "rtFree rtFreeWithDevSync" ACL(aclrtFree) ACL(aclrtFreeWithDevSync), true, POOL_DEVICE)
RELEASE_HOOK(unmap, "rtUnmapMem" ACL(aclrtUnmapMem), false, POOL_DEVICE)
RELEASE_HOOK(release_pinned, "rtFreeHost rtFreeHostWithDevSync" ACL(aclrtFreeHost) ACL(aclrtFreeHostWithDevSync),
             true, POOL_PINNED)
