/* What a probe calls to record. Every function is safe on any thread, before main, after fork, and
 * when nothing is recording; none changes errno. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <time.h>

#include "records.h"

#ifdef __cplusplus
extern "C" {
#endif

#define OPTAP_EXPORT __attribute__((visibility("default")))

static inline int64_t optap_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* ---- Recording ---- */

/* A process records for the collector whose address is in OPTAP_RINGS, or for the one given here. */
OPTAP_EXPORT void optap_attach(const char *address);
OPTAP_EXPORT void optap_detach(void);

/* Whether to begin recording new work: false while the session is paused. Scopes that have begun still end then,
 * and texts, devices and the device work that was asked for earlier are still taken. */
OPTAP_EXPORT bool optap_recording(void);

/* Whether there is a session, paused or not. */
OPTAP_EXPORT bool optap_attached(void);
OPTAP_EXPORT bool optap_can_pause(void);

/* Whether it pauses for all but a sample of the steps. */
OPTAP_EXPORT bool optap_has_budget(void);

/* For a probe that costs something merely by being on. Calls `follower` now, and whenever the session pauses or resumes:
 * from a thread of the core's or, under a budget, from the one that ends a step.
 * The process records again only once every follower has returned.
 * A forked child has no followers. */
typedef void optap_follower(bool recording);
OPTAP_EXPORT void optap_follow_switch(optap_follower *follower);

/* The rank comes from the environment as it was at the first record, or at this call. */
OPTAP_EXPORT void optap_reread_rank(void);

/* Says that this process is normally ended in the middle of its work, as a data loader's worker is. */
OPTAP_EXPORT void optap_note_worker(void);

/* How long a framework's callbacks took for one op. The session keeps a mean, mostly of the latest. */
OPTAP_EXPORT void optap_note_callbacks(int64_t took_ns);

/* Changes when texts, ids and declared devices stop being valid: after fork or a new attach. */
OPTAP_EXPORT uint32_t optap_generation(void);

/* Tells the user something once per session, however many processes say it. */
OPTAP_EXPORT void optap_warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Says why this process uses a framework or runtime unseen. It is then named, and the session is not whole. */
OPTAP_EXPORT void optap_warn_unrecorded(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Says that the program has loaded this runtime, so that a run which then shows no launch can warn. */
OPTAP_EXPORT void optap_note_loaded(enum optap_runtime runtime);

/* Counts records lost before they reached the probe, such as in a vendor's buffers. */
OPTAP_EXPORT void optap_count_dropped(uint64_t records);

/* Adds to, or takes from, the records that a device still owes. What is owed when the process ends,
 * however it ends, is counted as dropped. */
OPTAP_EXPORT void optap_await(int64_t records);

/* ---- Texts ----
 * A text expires once megabytes of other texts have followed it, so intern at each use rather than
 * keeping the result; a repeat costs one hash. Zero means the ring had no room. */

OPTAP_EXPORT optap_text optap_intern(const void *bytes, size_t length);
OPTAP_EXPORT optap_text optap_intern_string(const char *string); /* zero for NULL */

/* For a text that is cheaper to hash than to spell out: look it up, and define it only on a miss. */
OPTAP_EXPORT optap_text optap_find_text(uint64_t hash);
OPTAP_EXPORT optap_text optap_define_text(uint64_t hash, const void *bytes, size_t length);
OPTAP_EXPORT uint64_t optap_hash_bytes(const void *bytes, size_t length);

static inline uint64_t optap_hash_step(uint64_t hash, uint64_t word) {
    __uint128_t product = (__uint128_t)(hash ^ word ^ 0x2d358dccaa6c78a5u) * 0x9e3779b97f4a7c15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

#define OPTAP_MAX_TEXT_BYTES 65536

/* ---- Scopes ----
 * A scope stays visible in the ring until it ends, so a crash or hang shows what was open. Scopes may
 * end in any order and on any thread. The begin functions return NULL when there is nothing to end,
 * and the end functions accept it. A scope whose name is zero is counted as dropped. */

typedef struct optap_slot optap_scope;

OPTAP_EXPORT optap_scope *optap_begin_op(optap_text name, optap_text inputs, int64_t autograd_sequence);
/* An op that outlives its caller: it has no parent and takes no children. */
OPTAP_EXPORT optap_scope *optap_begin_async_op(optap_text name, optap_text inputs);
OPTAP_EXPORT optap_scope *optap_begin_range(optap_text name);
/* A range that is recorded between a budget's windows too, since steps, hangs or waits are known by it. */
OPTAP_EXPORT optap_scope *optap_begin_vital_range(optap_text name);
OPTAP_EXPORT optap_scope *optap_begin_call(optap_text name);

/* Returns the end time if this was its thread's outermost op, else zero. */
OPTAP_EXPORT int64_t optap_end(optap_scope *scope);
OPTAP_EXPORT void optap_end_call(optap_scope *call, int64_t status);

/* Replaces the inputs that an open op was begun with. */
OPTAP_EXPORT void optap_set_inputs(optap_scope *op, optap_text inputs);

/* Says that the thread was running, and not waiting, in the pause before this open op, which is an outermost one. */
OPTAP_EXPORT void optap_mark_after_python(optap_scope *op);

/* The inputs of this thread's innermost op. */
OPTAP_EXPORT optap_text optap_current_inputs(void);

/* For a hook that needs a call's times too, and so saves two readings of the clock. A NULL scope starts now. */
OPTAP_EXPORT int64_t optap_start_of(const optap_scope *scope);
OPTAP_EXPORT void optap_end_call_at(optap_scope *call, int64_t status, int64_t end_ns);

/* Marks the innermost op as issuing a collective: device work launched under it inherits this. */
OPTAP_EXPORT void optap_mark_collective(optap_text group, int64_t sequence, int64_t bytes);

/* The name of this thread's innermost open op; zero if it has none. */
OPTAP_EXPORT optap_text optap_current_op_name(void);

/* This thread's open ops, for work asked for by `call`, which may be NULL. */
OPTAP_EXPORT struct optap_origin optap_current_origin(const optap_scope *call);

/* Ends an explicit step. All others are inferred from the events of step.h, which a process no longer reports
 * once it has called this. A step with a pause in it takes its number and leaves no record. */
OPTAP_EXPORT void optap_step(enum optap_step_source source);

/* ---- Work that an op hands to another thread ----
 * While that thread has no op of its own open, its calls and device work belong to the op that handed them over. They
 * are recorded if that op was, even once a pause has begun. */

struct optap_handover {
    struct optap_origin origin;
    bool mstx_muted;
};

/* On the op's thread. False if no op is being recorded. */
OPTAP_EXPORT bool optap_hand_over(struct optap_handover *handover);

/* The finder is called on any thread, and gives the handover that the thread is working on, if there is one. */
typedef bool optap_handover_finder(struct optap_handover *handover);
OPTAP_EXPORT void optap_find_handovers_with(optap_handover_finder *finder);
OPTAP_EXPORT bool optap_works_for_op(void);

/* For ranges that are recorded before they reach mstx. Holds for this thread, and the work that it hands over. */
OPTAP_EXPORT void optap_mute_mstx(bool muted);
OPTAP_EXPORT bool optap_mstx_muted(void);

/* ---- Devices ---- */

struct optap_device_info {
    optap_device device;
    const char *vendor;
    const char *name;
    const char *target; /* compute capability, AMD target id or Ascend SoC name; may be NULL */
    const char *uuid;   /* may be NULL */
    int32_t cores;      /* zero when unknown, as is memory_bytes */
    int64_t memory_bytes;
    bool simulated;
};

/* Publishes a DeviceSummary, once per process and device. Declare a device before recording on it. */
OPTAP_EXPORT void optap_declare_device(const struct optap_device_info *info);
OPTAP_EXPORT bool optap_device_declared(optap_device device);

/* A record with impossible times, such as a start of zero, is counted as invalid by the collector.
 * One that no recorded op or call asked for is ignored if it starts in a pause. */
OPTAP_EXPORT void optap_record_kernel(const struct optap_kernel_record *kernel);
OPTAP_EXPORT void optap_record_transfer(const struct optap_transfer_record *transfer);
OPTAP_EXPORT void optap_record_memory(const struct optap_memory_record *memory);
OPTAP_EXPORT void optap_record_memory_sample(optap_device device, const char *allocator, int64_t bytes,
                                             int64_t reserved_bytes);
OPTAP_EXPORT void optap_record_holding(const struct optap_holding_record *holding);
OPTAP_EXPORT void optap_record_failure(const struct optap_failure_record *failure);
OPTAP_EXPORT void optap_record_sync(const struct optap_sync_record *sync);
OPTAP_EXPORT void optap_record_overhead(const struct optap_overhead_record *overhead);

/* For the `detail` of a kernel or transfer. */
static inline optap_text optap_intern_detail(const struct optap_detail_record *detail) {
    return optap_intern(detail, sizeof *detail);
}

/* Says that this thread's innermost op is putting work into a graph. Returns the `capture_op` of that work's replays,
 * which is zero outside any op. */
OPTAP_EXPORT uint64_t optap_record_capture(void);

/* ---- Rare rows ---- */

/* Takes ["frame", {"column": value}]: see ring/json_rows.py. It is recorded in a pause too, as later ops refer to it. */
OPTAP_EXPORT void optap_record_row(const char *json);

/* ---- Reports from inside kernels ---- */

struct optap_mstx_site {
    const char *file; /* may be NULL */
    uint64_t pc;
    uint32_t line;
    uint32_t launch; /* differs from the device's other open launches; zero on the host */
    uint32_t block;
    optap_device device;
};

/* `length` is what the kernel claimed, and `stored` is how much of `bytes` to keep: see sanitizer/interfaces.py.
 * Does nothing without --sanitize. Waits for room in the ring as long as the collector lives. */
OPTAP_EXPORT void optap_record_mstx(const struct optap_mstx_site *site, uint32_t interface_id, uint32_t length,
                                    const void *bytes, size_t stored);

#ifdef __cplusplus
}
#endif
