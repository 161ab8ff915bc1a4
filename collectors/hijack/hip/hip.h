/* What the files of the HIP hooks share.
 *
 * Before ROCm 7 every HIP call overwrites the thread's last error, and since then every failing one does. So
 * optap calls HIP only next to a call of the program's that has, or will have, the same outcome. */
#pragma once

#include "../work.h"
#include "abi.h"
#include "hook.h"
#include "locks.h"

#define HIP_DEVICE(ordinal) OPTAP_DEVICE(OPTAP_RUNTIME_HIP, ordinal)
#define HIP_UNKNOWN_DEVICE HIP_DEVICE(0xffffff)

/* Code built with per-thread default streams calls a twin of each function. */
#define HIP_HOOK(name, parameters, arguments) OPTAP_HOOK_FAMILY(name, #name " " #name "_spt", 0, parameters, arguments)

/* ---- devices.c ---- */

/* Publishes the device's summary unless that is done. Until a call has `succeeded` on it, it may not exist. */
void hip_declare_device(optap_device device, bool succeeded);

/* The one declared device at this PCI address, or else `otherwise`. */
optap_device hip_device_at(uint32_t pci_domain, uint32_t pci_location, optap_device otherwise);

/* ---- streams.c ---- */

struct hip_stream {
    void *handle;
    int64_t number;
    optap_device device;
};

struct hip_stream hip_stream_of(const struct optap_call *call, void *handle);

/* Whether work just accepted by this stream went into a graph, instead of to the device. */
bool hip_captures(const struct hip_stream *stream);
bool hip_any_capture_is_open(void);

/* ---- names.c ---- */

optap_text hip_name_of_symbol(const char *symbol);
optap_text hip_name_of_stub(const void *stub, void *stream);
optap_text hip_name_of_function(void *function);
optap_text hip_name_of_sdk_kernel(uint64_t kernel);
void hip_sdk_kernel_loaded(uint64_t kernel, const char *name);
void hip_sdk_kernel_unloaded(uint64_t kernel);

/* ---- tasks.c ---- */

/* A launch or a transfer, as the program asked for it. */
struct hip_work {
    void *stream;
    const void *stub; /* a launch has this, or a function, or neither if it is of a graph */
    void *function;
    hip_dim3 grid, block;
    bool is_transfer, is_one_of_several;
    enum optap_direction direction;
    int64_t bytes;
    struct optap_end_of_copy ends[2]; /* the target, and the source */
};

/* What a task's row takes from the host. */
struct hip_cause {
    struct optap_origin origin;
    int64_t stream;
    int64_t bytes;
    hip_dim3 grid, block;
    optap_device device;
    bool is_transfer;
    uint8_t direction;
};

#define HIP_UNKNOWN_CAUSE ((struct hip_cause){.origin = OPTAP_NO_ORIGIN, .stream = -1, .device = HIP_UNKNOWN_DEVICE})

/* This thread's latest launch or transfer, which work.c fills in. */
extern __thread struct hip_current {
    struct hip_work work;
    struct hip_cause cause;
    struct hip_stream stream;
    bool in_call, claimed;
} hip_current;

/* What this thread is asking HIP for, if that is being recorded. */
const struct hip_work *hip_current_work(void);

/* When this thread hands the device a task that the SDK or the tracer callback will report, so the hook does not. */
struct hip_cause hip_claim_work(void);

static inline hip_dim3 hip_blocks_for(hip_dim3 work_items, hip_dim3 block) {
    if (!block.x || !block.y || !block.z) return (hip_dim3){0};
    return (hip_dim3){(uint32_t)(((uint64_t)work_items.x + block.x - 1) / block.x),
                      (uint32_t)(((uint64_t)work_items.y + block.y - 1) / block.y),
                      (uint32_t)(((uint64_t)work_items.z + block.z - 1) / block.z)};
}

struct hip_times {
    int64_t start_ns, duration_ns;
    enum optap_timing timing;
};

void hip_record_kernel(const struct hip_cause *cause, struct hip_times times, optap_text name, hip_dim3 grid,
                       hip_dim3 block);
void hip_record_transfer(const struct hip_cause *cause, struct hip_times times);

/* ---- sdk_loading.c and sdk_tool.c ---- */

/* False if the user wants no device times. */
bool hip_device_times_are_wanted(void);

/* Whether rocprofiler-sdk has taken optap as a tool, and whether it is known to see this process's kernels. */
bool hip_sdk_is_on(void);
bool hip_sdk_is_tracing(void);

/* Has the SDK trace only while the current session records. Cheap to repeat. */
void hip_sdk_follow_session(void);

/* For an SDK that came too late to see a kernel. */
void hip_sdk_give_up(void);
void hip_sdk_flush(void);

/* When a kernel has only its enqueue time: warns if an SDK is there and could have given more. */
void hip_explain_enqueue_times(void);

/* ---- tracer_sharing.c and tracer_records.c: device times without the SDK ---- */

/* Before each launch or transfer. Does nothing on a HIP whose tracer callback is unknown. */
void hip_use_tracer(void);
bool hip_tracer_is_on(void);
void hip_tracer_call_ended(bool succeeded);
void hip_tracer_flush(void);

/* ---- work.c ---- */

/* Around the original. A call that asks for several launches or transfers begins the first, and ends each. */
void hip_begin_work(struct optap_call *call, const struct hip_work *work);
void hip_end_work(struct optap_call *call, const struct hip_work *work);

/* The trailing arguments fill a struct hip_work. */
#define HIP_WORK_HOOK(name, parameters, arguments, ...) \
    HIP_HOOK(name, parameters, arguments) {             \
        struct hip_work work = {__VA_ARGS__};           \
        hip_begin_work(call, &work);                    \
        OPTAP_FORWARD arguments;                        \
        hip_end_work(call, &work);                      \
    }
