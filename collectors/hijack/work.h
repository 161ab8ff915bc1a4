/* What every runtime's probe says about device work in the same way. */
#pragma once

#include <string.h>

#include "optap.h"

#define OPTAP_UNNAMED_KERNEL "(unnamed kernel)"
#define OPTAP_NO_ORIGIN ((struct optap_origin){.sequence = -1, .bytes = -1})

/* For a name that is never changed or freed, and so is known by its address. */
static inline optap_text optap_intern_constant(const char *name) {
    uint64_t hash = ~optap_hash_step(0, (uintptr_t)name);
    return optap_find_text(hash) ?: optap_define_text(hash, name, strlen(name));
}

/* Records that were awaited and will never come. Left awaited, they would be counted again at exit. */
static inline void optap_drop_awaited(uint64_t records) {
    optap_count_dropped(records);
    optap_await(-(int64_t)records);
}

static inline enum optap_direction optap_direction_between(bool from_device, bool to_device) {
    if (from_device) return to_device ? OPTAP_DIRECTION_DEVICE_TO_DEVICE : OPTAP_DIRECTION_DEVICE_TO_HOST;
    return to_device ? OPTAP_DIRECTION_HOST_TO_DEVICE : OPTAP_DIRECTION_HOST_TO_HOST;
}

/* CUDA, HIP and both of Ascend's families number the first four kinds of copy alike. */
static inline enum optap_direction optap_direction_of_kind(uint32_t kind) {
    return kind < 4 ? optap_direction_between(kind & 2, kind & 1) : OPTAP_DIRECTION_UNKNOWN;
}

/* A kernel or a transfer, between the call that asks for it and its row. */
struct optap_work {
    bool is_transfer;
    union {
        struct optap_origin origin; /* the first member of both */
        struct optap_kernel_record kernel;
        struct optap_transfer_record transfer;
    };
};

/* A field that both have. */
#define OPTAP_WORK_FIELD(work, field) (*((work)->is_transfer ? &(work)->transfer.field : &(work)->kernel.field))

static inline void optap_time_work(struct optap_work *work, enum optap_timing timing, int64_t start_ns,
                                   int64_t duration_ns) {
    OPTAP_WORK_FIELD(work, timing) = (uint8_t)timing;
    OPTAP_WORK_FIELD(work, start_ns) = start_ns;
    OPTAP_WORK_FIELD(work, duration_ns) = duration_ns;
}

static inline void optap_record_work(const struct optap_work *work) {
    if (work->is_transfer) optap_record_transfer(&work->transfer);
    else optap_record_kernel(&work->kernel);
}
