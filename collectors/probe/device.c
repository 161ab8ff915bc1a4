/* Devices and the work recorded on them. */
#include <stdlib.h>

#include "recorder.h"

bool optap_device_declared(optap_device device) {
    struct recorder *recorder = current_recorder();
    for (int i = 0; recorder && i < MAX_DEVICES && ACQUIRE(recorder->devices[i]); i++)
        if (LOAD(recorder->devices[i]) == device + 1) return true;
    return false;
}

static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

void optap_declare_device(const struct optap_device_info *info) {
    struct recorder *recorder = current_recorder();
    if (!recorder || optap_device_declared(info->device)) return;
    /* MIOpen's overrides pick the tuning data this process uses, so they are read here. */
    bool amd = info->device >> 24 == OPTAP_RUNTIME_HIP;
    const char *target = amd ? setting("MIOPEN_DEVICE_ARCH") : NULL;
    struct optap_device_record record = {
        .memory_bytes = info->memory_bytes,
        .cores = info->cores,
        .device = info->device,
        .vendor = optap_intern_string(info->vendor),
        .name = optap_intern_string(info->name),
        .target = optap_intern_string(target ? target : info->target),
        .enforced_name = optap_intern_string(amd ? setting("MIOPEN_DEBUG_ENFORCE_DEVICE") : NULL),
        .uuid = optap_intern_string(info->uuid),
        .simulated = info->simulated,
    };
    if (!optap_append(recorder, OPTAP_DEVICE_SUMMARY, DEFINITION, &record, sizeof record)) return;
    /* Marked only now, so that no thread's kernel can precede it. The collector ignores a repeat. */
    for (int i = 0; i < MAX_DEVICES; i++) {
        uint32_t found = 0;
        if (__atomic_compare_exchange_n(&recorder->devices[i], &found, info->device + 1, false, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED) ||
            found == info->device + 1)
            return;
    }
}

static inline __attribute__((always_inline)) void record(enum optap_kind kind, bool complete, const void *fields,
                                                         size_t bytes) {
    struct recorder *recorder = current_recorder();
    if (recorder && !(complete && optap_append(recorder, kind, ORDINARY, fields, bytes))) count_dropped(recorder);
}

/* Some vendors' tools go on reporting through a pause. */
static inline bool wanted(bool asked_for, int64_t start_ns) {
    struct optap_control *control = live_control();
    if (!control) return false;
    return asked_for || !ACQUIRE(control->switches) ||
           (start_ns >= LOAD(control->opened_ns) && start_ns < LOAD(control->closed_ns));
}

void optap_record_kernel(const struct optap_kernel_record *kernel) {
    if (!wanted(kernel->origin.op || kernel->origin.call, kernel->start_ns)) return;
    record(OPTAP_KERNEL, kernel->name != 0, kernel, sizeof *kernel);
}

void optap_record_transfer(const struct optap_transfer_record *transfer) {
    if (!wanted(transfer->origin.op || transfer->origin.call, transfer->start_ns)) return;
    record(OPTAP_TRANSFER, true, transfer, sizeof *transfer);
}

void optap_record_sync(const struct optap_sync_record *sync) {
    if (wanted(sync->op || sync->call, sync->start_ns)) record(OPTAP_SYNC, true, sync, sizeof *sync);
}

void optap_record_overhead(const struct optap_overhead_record *overhead) {
    if (!wanted(overhead->op || overhead->call, overhead->start_ns)) return;
    record(OPTAP_OVERHEAD, overhead->name != 0, overhead, sizeof *overhead);
}

uint64_t optap_record_capture(void) {
    struct recorder *recorder = current_recorder();
    struct optap_origin origin = optap_current_origin(NULL);
    if (!recorder || !origin.op) return 0;
    struct optap_capture_record capture = {origin.op, origin.stack, optap_current_inputs()};
    optap_append(recorder, OPTAP_CAPTURE, DEFINITION, &capture, sizeof capture);
    return origin.op;
}

void optap_record_row(const char *json) {
    struct optap_row_record row = {optap_intern_string(json)};
    record(OPTAP_ROW, row.json != 0, &row, sizeof row);
}

void optap_record_memory(const struct optap_memory_record *memory) {
    if (wanted(memory->op || optap_has_budget(), memory->start_ns)) record(OPTAP_MEMORY, true, memory, sizeof *memory);
}

void optap_record_holding(const struct optap_holding_record *holding) {
    if (wanted(false, holding->start_ns)) record(OPTAP_HOLDING, true, holding, sizeof *holding);
}

void optap_record_failure(const struct optap_failure_record *failure) {
    if (wanted(failure->op || optap_has_budget(), failure->start_ns)) record(OPTAP_FAILURE, true, failure, sizeof *failure);
}

void optap_record_memory_sample(optap_device device, const char *allocator, int64_t bytes, int64_t reserved_bytes) {
    optap_record_memory(&(struct optap_memory_record){
        .op = optap_current_origin(NULL).op,
        .start_ns = optap_now(),
        .bytes = bytes,
        .reserved_bytes = reserved_bytes,
        .allocator = optap_intern_string(allocator),
        .device = device,
        .event = OPTAP_MEMORY_EVENT_SAMPLE,
    });
}
