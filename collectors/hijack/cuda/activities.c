/* Rows from CUPTI's activity records: kernels, copies, fills, allocations and overheads. */
#include <stdlib.h>

#include "../demangle.h"
#include "probe.h"

static optap_demangler *demangler;

void prepare_records(void) { demangler = optap_find_demangler(); }

/* Zero is for a time that CUPTI never got. */
static int64_t moment(uint64_t ns, int64_t offset_ns) { return ns ? (int64_t)ns + offset_ns : 0; }

static optap_text intern_detail(struct optap_detail_record detail) {
    detail.capture_op = capture_op_of(detail.graph_node);
    return optap_intern_detail(&detail);
}

static void record_kernel(const struct kernel_activity *activity, int64_t offset_ns) {
    optap_record_kernel(&(struct optap_kernel_record){
        .origin = claim_origin(activity->correlation),
        .start_ns = moment(activity->start, offset_ns),
        .duration_ns = (int64_t)(activity->end - activity->start),
        .stream = activity->stream,
        .name = optap_intern_demangled(demangler, activity->name ? activity->name : OPTAP_UNNAMED_KERNEL),
        .device = gpu(activity->device),
        .grid = {activity->grid[0], activity->grid[1], activity->grid[2]},
        .block = {activity->block[0], activity->block[1], activity->block[2]},
        .engine = OPTAP_ENGINE_GPU,
        .timing = OPTAP_TIMING_DEVICE,
        .detail = intern_detail((struct optap_detail_record){
            .graph_node = activity->graph_node,
            .graph = activity->graph,
            .context = activity->context,
            .registers = activity->registers,
            .shared_memory_bytes = activity->static_shared_bytes + activity->dynamic_shared_bytes,
        }),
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

static void record_transfer(const struct transfer_activity *activity, int64_t offset_ns) {
    bool between_peers = activity->kind == KIND_PEER_MEMCPY;
    optap_record_transfer(&(struct optap_transfer_record){
        .origin = claim_origin(between_peers ? activity->peer.correlation : activity->local.correlation),
        .start_ns = moment(activity->start, offset_ns),
        .duration_ns = (int64_t)(activity->end - activity->start),
        .stream = activity->stream,
        .bytes = (int64_t)activity->bytes,
        .device = gpu(activity->device),
        .direction = (uint8_t)direction_of(activity),
        .host_memory = (uint8_t)host_memory_of(activity),
        .timing = OPTAP_TIMING_DEVICE,
        .detail = intern_detail((struct optap_detail_record){
            .graph_node = between_peers ? activity->peer.graph_node : activity->local.graph_node,
            .graph = between_peers ? activity->peer.graph : activity->local.graph,
            .context = activity->context,
            .source_device = between_peers ? gpu(activity->peer.source) : OPTAP_HOST,
            .destination_device = between_peers ? gpu(activity->peer.destination) : OPTAP_HOST,
        }),
    });
}

static void record_memory(const struct memory_activity *activity, int64_t offset_ns) {
    static const char *const allocators[] = {
        [MEMORY_PINNED] = "pinned", [MEMORY_DEVICE] = "device", [MEMORY_ARRAY] = "array", [MEMORY_MANAGED] = "managed"};
    /* The other kinds are the variables of loaded modules, which the program did not allocate. */
    if (activity->memory_kind < MEMORY_PINNED || activity->memory_kind > MEMORY_MANAGED) return;
    optap_record_memory(&(struct optap_memory_record){
        .op = claim_origin(activity->correlation).op,
        .start_ns = moment(activity->timestamp, offset_ns),
        .address = activity->address,
        .bytes = (int64_t)activity->bytes,
        .allocator = optap_intern_string(allocators[activity->memory_kind]),
        .device = activity->memory_kind == MEMORY_PINNED ? OPTAP_HOST : gpu(activity->device),
        .event = activity->operation == OPERATION_ALLOCATION ? OPTAP_MEMORY_EVENT_ALLOC : OPTAP_MEMORY_EVENT_FREE,
    });
}

/* Named as in PyTorch's traces. */
static const struct overhead {
    uint32_t kind;
    const char *name;
    enum optap_cause cause;
} OVERHEADS[] = {
    {OVERHEAD_COMPILER, "Driver Compiler", OPTAP_CAUSE_COMPILE},
    {OVERHEAD_MODULE_LOADING, "Runtime Triggered Module Loading", OPTAP_CAUSE_COMPILE},
    {OVERHEAD_FUNCTION_LOADING, "Lazy Function Loading", OPTAP_CAUSE_COMPILE},
    {OVERHEAD_QUEUE_FULL, "Command Buffer Full", OPTAP_CAUSE_LAUNCH},
    {OVERHEAD_INSTRUMENTATION, "Instrumentation", OPTAP_CAUSE_PROFILER},
    {OVERHEAD_RESOURCE, "Resource", OPTAP_CAUSE_PROFILER},
    {OVERHEAD_BUFFER_REQUEST, "Activity Buffer Request", OPTAP_CAUSE_PROFILER},
    {OVERHEAD_UNIFIED_MEMORY, "UVM Activity Init", OPTAP_CAUSE_PROFILER},
    {0, "Unknown", OPTAP_CAUSE_OTHER},
};

static void record_overhead(const struct overhead_activity *activity, int64_t offset_ns) {
    bool is_extended = nvidia.version >= VERSION_12_4;
    /* CUPTI does not say whether each of several subscribers gets a copy. */
    if (is_extended && !nvidia.shared) free(activity->details);
    /* Each of the probe's own flushes leaves a record, and a request for a buffer to hold it, even in an idle program. */
    bool is_own = activity->overhead_kind == OVERHEAD_FLUSH ||
                  (activity->overhead_kind == OVERHEAD_BUFFER_REQUEST && !activity->correlation);
    if (is_own || !activity->start) return;
    const struct overhead *overhead = OVERHEADS;
    while (overhead->kind && overhead->kind != activity->overhead_kind) overhead++;
    struct optap_origin origin = find_origin(is_extended ? activity->correlation : 0);
    optap_record_overhead(&(struct optap_overhead_record){
        .op = origin.op,
        .call = origin.call,
        .start_ns = moment(activity->start, offset_ns),
        .duration_ns = (int64_t)(activity->end - activity->start),
        .name = optap_intern_constant(overhead->name),
        .cause = (uint8_t)overhead->cause,
    });
}

void record_activity(const void *activity, int64_t offset_ns) {
    switch (*(const uint32_t *)activity) {
        case KIND_CONCURRENT_KERNEL: return record_kernel(activity, offset_ns);
        case KIND_MEMCPY:
        case KIND_PEER_MEMCPY:
        case KIND_MEMSET: return record_transfer(activity, offset_ns);
        case KIND_MEMORY: return record_memory(activity, offset_ns);
        case KIND_OVERHEAD: return record_overhead(activity, offset_ns);
    }
}
