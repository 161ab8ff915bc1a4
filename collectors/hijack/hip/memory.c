/* Allocations and frees. */
#include "allocations.h"
#include "hip.h"

static void record(struct optap_call *call, enum optap_memory_event event, struct allocation allocation) {
    if (call->recording && allocation.device != OPTAP_HOST) hip_declare_device(allocation.device, true);
    record_allocation(call, event, allocation);
}

static void allocated(struct optap_call *call, void *address, size_t bytes, enum pool pool, void *stream_handle) {
    struct hip_stream stream = hip_stream_of(call, stream_handle);
    if (!address) return;
    bool captured = hip_captures(&stream);
    enum optap_action action = captured || pool == POOL_MAPPED ? OPTAP_ACTION_ADOPT : OPTAP_ACTION_ALLOCATE;
    OPTAP_NOTE(&call->memory, action, space_of(pool), address, bytes);
    if (captured) return;
    struct allocation allocation = allocation_at(address, bytes, pool, stream.device);
    keep_allocation(allocation);
    record(call, OPTAP_MEMORY_EVENT_ALLOC, allocation);
}

/* `old` is NULL if no hook saw the allocation. */
static void freed(struct optap_call *call, const struct allocation *old, void *address, uint64_t bytes, enum pool pool,
                  void *stream_handle) {
    struct hip_stream stream = hip_stream_of(call, stream_handle);
    if ((int)call->result != 0 || hip_captures(&stream)) {
        if (old) keep_allocation(*old);
        if ((int)call->result == 0) OPTAP_NOTE(&call->memory, OPTAP_ACTION_ADOPT, space_of(pool), address, 1);
    } else if (address) {
        struct allocation allocation = old ? *old : allocation_at(address, bytes, pool, stream.device);
        if (bytes != UNKNOWN_BYTES) allocation.span.bytes = bytes;
        record(call, OPTAP_MEMORY_EVENT_FREE, allocation);
    }
}

#define ALLOCATION_HOOK(id, symbols, parameters, arguments, address, bytes, pool, stream) \
    OPTAP_HOOK_FAMILY(id, symbols, 0, parameters, arguments) {                            \
        if (OPTAP_FORWARD arguments == 0) allocated(call, address, bytes, pool, stream);  \
    }

#define FREE_HOOK(id, symbols, parameters, arguments, bytes, pool, stream)                              \
    OPTAP_HOOK_FAMILY(id, symbols, 0, parameters, arguments) {                                          \
        struct allocation old;                                                                          \
        bool known = take_allocation(address, &old);                                                    \
        if (pool != POOL_MAPPED) OPTAP_NOTE(&call->memory, OPTAP_ACTION_FREE, space_of(pool), address); \
        OPTAP_FORWARD arguments;                                                                        \
        freed(call, known ? &old : NULL, address, bytes, pool, stream);                                 \
    }

ALLOCATION_HOOK(allocate, "hipMalloc", (void **out, size_t size), (out, size), *out, size, POOL_DEVICE, NULL)
ALLOCATION_HOOK(allocate_with_flags, "hipExtMallocWithFlags", (void **out, size_t size, unsigned flags),
                (out, size, flags), *out, size, POOL_DEVICE, NULL)
ALLOCATION_HOOK(allocate_async, "hipMallocAsync", (void **out, size_t size, void *stream), (out, size, stream), *out,
                size, POOL_DEVICE, stream)
ALLOCATION_HOOK(allocate_from_pool, "hipMallocFromPoolAsync", (void **out, size_t size, void *pool, void *stream),
                (out, size, pool, stream), *out, size, POOL_DEVICE, stream)
ALLOCATION_HOOK(allocate_rows, "hipMallocPitch", (void **out, size_t *pitch, size_t width, size_t height),
                (out, pitch, width, height), *out, *pitch * height, POOL_DEVICE, NULL)
ALLOCATION_HOOK(allocate_element_rows, "hipMemAllocPitch",
                (void **out, size_t *pitch, size_t width, size_t height, unsigned element_size),
                (out, pitch, width, height, element_size), *out, *pitch * height, POOL_DEVICE, NULL)
ALLOCATION_HOOK(allocate_volume, "hipMalloc3D", (hip_pitched_pointer *out, hip_extent extent), (out, extent),
                out->address, out->pitch * extent.height * extent.depth, POOL_DEVICE, NULL)
ALLOCATION_HOOK(allocate_managed, "hipMallocManaged", (void **out, size_t size, unsigned flags), (out, size, flags),
                *out, size, POOL_MANAGED, NULL)
ALLOCATION_HOOK(allocate_pinned, "hipMallocHost hipMemAllocHost", (void **out, size_t size), (out, size), *out, size,
                POOL_PINNED, NULL)
ALLOCATION_HOOK(allocate_pinned_with_flags, "hipHostMalloc hipHostAlloc", (void **out, size_t size, unsigned flags),
                (out, size, flags), *out, size, POOL_PINNED, NULL)
ALLOCATION_HOOK(map, "hipMemMap", (void *address, size_t size, size_t offset, void *handle, unsigned long long flags),
                (address, size, offset, handle, flags), address, size, POOL_MAPPED, NULL)

FREE_HOOK(release, "hipFree", (void *address), (address), UNKNOWN_BYTES, POOL_DEVICE, NULL)
FREE_HOOK(release_async, "hipFreeAsync", (void *address, void *stream), (address, stream), UNKNOWN_BYTES, POOL_DEVICE,
          stream)
FREE_HOOK(release_pinned, "hipHostFree hipFreeHost", (void *address), (address), UNKNOWN_BYTES, POOL_PINNED, NULL)
FREE_HOOK(unmap, "hipMemUnmap", (void *address, size_t size), (address, size), size, POOL_MAPPED, NULL)

/* Device memory that the program did not allocate. */
#define ADOPTION_HOOK(name, parameters, arguments)                                                           \
    OPTAP_HOOK_FAMILY(name, #name, OPTAP_UNREPORTED, parameters, arguments) {                                \
        if (OPTAP_FORWARD arguments == 0 && out) OPTAP_NOTE(&call->memory, OPTAP_ACTION_ADOPT, .address = *out); \
    }

ADOPTION_HOOK(hipIpcOpenMemHandle, (void **out, hip_ipc_handle handle, unsigned flags), (out, handle, flags))
ADOPTION_HOOK(hipGetSymbolAddress, (void **out, const void *symbol), (out, symbol))
ADOPTION_HOOK(hipModuleGetGlobal, (void **out, size_t *size, void *module, const char *name), (out, size, module, name))
