/* Kernels, copies, fills and allocations, from the buffers that CUPTI fills. */
#include <errno.h>
#include <stdlib.h>

#include "../demangle.h"
#include "probe.h"

/* CUPTI keeps a buffer until all its work has finished, so small ones keep the data live. Past the
 * limit it drops records and counts them. */
#define BUFFER_BYTES (256 << 10)
#define MAX_BUFFERS 128

/* Never the plain kernel kind, which serializes kernels. */
static const int KINDS[] = {KIND_CONCURRENT_KERNEL, KIND_MEMCPY, KIND_PEER_MEMCPY, KIND_MEMSET, KIND_MEMORY};

static int buffers_out;
static optap_demangler *demangler;

static uint64_t monotonic_clock(void) { return (uint64_t)optap_now(); }

static optap_device gpu(uint32_t ordinal) { return OPTAP_DEVICE(OPTAP_RUNTIME_CUDA, ordinal); }

static void record_kernel(const struct kernel_activity *activity) {
    optap_record_kernel(&(struct optap_kernel_record){
        .origin = claim_origin(activity->correlation),
        .start_ns = (int64_t)activity->start,
        .duration_ns = (int64_t)(activity->end - activity->start),
        .stream = activity->stream,
        .name = optap_intern_demangled(demangler, activity->name ? activity->name : OPTAP_UNNAMED_KERNEL),
        .device = gpu(activity->device),
        .grid = {activity->grid[0], activity->grid[1], activity->grid[2]},
        .block = {activity->block[0], activity->block[1], activity->block[2]},
        .engine = OPTAP_ENGINE_GPU,
        .timing = OPTAP_TIMING_DEVICE,
    });
}

static enum optap_direction direction_of(const struct transfer_activity *activity) {
    if (activity->kind == KIND_MEMSET) return OPTAP_DIRECTION_FILL;
    switch (activity->copy_kind) {
        case COPY_HTOD:
        case COPY_HTOA: return OPTAP_DIRECTION_HOST_TO_DEVICE;
        case COPY_DTOH:
        case COPY_ATOH: return OPTAP_DIRECTION_DEVICE_TO_HOST;
        case COPY_ATOA:
        case COPY_ATOD:
        case COPY_DTOA:
        case COPY_DTOD: return OPTAP_DIRECTION_DEVICE_TO_DEVICE;
        case COPY_HTOH: return OPTAP_DIRECTION_HOST_TO_HOST;
        case COPY_PTOP: return OPTAP_DIRECTION_PEER_TO_PEER;
        default: return OPTAP_DIRECTION_UNKNOWN;
    }
}

static enum optap_host_memory host_memory_of(const struct transfer_activity *activity) {
    if (activity->kind != KIND_MEMCPY) return OPTAP_HOST_MEMORY_UNKNOWN;
    uint8_t from = activity->source_kind, to = activity->destination_kind;
    if (from == MEMORY_PAGEABLE || to == MEMORY_PAGEABLE) return OPTAP_HOST_MEMORY_PAGEABLE;
    return from == MEMORY_PINNED || to == MEMORY_PINNED ? OPTAP_HOST_MEMORY_PINNED : OPTAP_HOST_MEMORY_UNKNOWN;
}

static void record_transfer(const struct transfer_activity *activity) {
    optap_record_transfer(&(struct optap_transfer_record){
        .origin = claim_origin(activity->kind == KIND_PEER_MEMCPY ? activity->peer_correlation : activity->correlation),
        .start_ns = (int64_t)activity->start,
        .duration_ns = (int64_t)(activity->end - activity->start),
        .stream = activity->stream,
        .bytes = (int64_t)activity->bytes,
        .device = gpu(activity->device),
        .direction = (uint8_t)direction_of(activity),
        .host_memory = (uint8_t)host_memory_of(activity),
        .timing = OPTAP_TIMING_DEVICE,
    });
}

static void record_memory(const struct memory_activity *activity) {
    static const char *const allocators[] = {
        [MEMORY_PINNED] = "pinned", [MEMORY_DEVICE] = "device", [MEMORY_ARRAY] = "array", [MEMORY_MANAGED] = "managed"};
    /* The other kinds are the variables of loaded modules, which the program did not allocate. */
    if (activity->memory_kind < MEMORY_PINNED || activity->memory_kind > MEMORY_MANAGED) return;
    optap_record_memory(&(struct optap_memory_record){
        .op = claim_origin(activity->correlation).op,
        .start_ns = (int64_t)activity->timestamp,
        .address = activity->address,
        .bytes = (int64_t)activity->bytes,
        .allocator = optap_intern_string(allocators[activity->memory_kind]),
        .device = activity->memory_kind == MEMORY_PINNED ? OPTAP_HOST : gpu(activity->device),
        .event = activity->operation == OPERATION_ALLOCATION ? OPTAP_MEMORY_EVENT_ALLOC : OPTAP_MEMORY_EVENT_FREE,
    });
}

static void count_dropped(void *context, uint32_t stream) {
    size_t dropped = 0;
    if (nvidia.cuptiActivityGetNumDroppedRecords(context, stream, &dropped) != RESULT_SUCCESS || !dropped) return;
    optap_drop_awaited(dropped);
}

static void on_buffer_request(uint8_t **buffer, size_t *size, size_t *max_records) {
    int program_errno = errno;
    *buffer = __atomic_load_n(&buffers_out, __ATOMIC_RELAXED) < MAX_BUFFERS ? malloc(BUFFER_BYTES) : NULL;
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
    if (*buffer) __atomic_fetch_add(&buffers_out, 1, __ATOMIC_RELAXED);
    errno = program_errno;
}

static void on_buffer_return(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    (void)size;
    for (void *record = NULL; used && nvidia.cuptiActivityGetNextRecord(buffer, used, &record) == RESULT_SUCCESS;) {
        uint32_t kind = *(const uint32_t *)record;
        if (kind == KIND_CONCURRENT_KERNEL) record_kernel(record);
        if (kind == KIND_MEMCPY || kind == KIND_PEER_MEMCPY || kind == KIND_MEMSET) record_transfer(record);
        if (kind == KIND_MEMORY) record_memory(record);
    }
    count_dropped(context, stream);
    if (buffer) __atomic_fetch_sub(&buffers_out, 1, __ATOMIC_RELAXED);
    free(buffer);
}

int prepare_activities(void) {
    demangler = optap_find_demangler();
    /* Before any kind is enabled. CUPTI then maps the GPU's clock onto this one, drift included. */
    int result = nvidia.cuptiActivityRegisterTimestampCallback(monotonic_clock);
    return result ?: nvidia.cuptiActivityRegisterCallbacks(on_buffer_request, on_buffer_return);
}

int enable_activities(void) {
    int result = RESULT_SUCCESS;
    for (size_t i = 0; !result && i < sizeof KINDS / sizeof *KINDS; i++) result = nvidia.cuptiActivityEnable(KINDS[i]);
    return result;
}

void disable_activities(void) {
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++) nvidia.cuptiActivityDisable(KINDS[i]);
}

void flush_activities(uint32_t flags) {
    nvidia.cuptiActivityFlushAll(flags);
    count_dropped(NULL, 0);
    if (flags & FLUSH_FORCED) forgive_possible_debts();
}
