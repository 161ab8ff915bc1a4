/* Evidence for the host-memory checks: what each call of the program asks of which memory, and from where.
 *
 * Note frees and accesses before the runtime is called, since it may crash on a bad one, and then the status that it
 * returned. Note allocations afterwards. Without --sanitize, nothing is noted. */
#pragma once

#include "optap.h"

/* One call. Start it with its runtime and name, and the rest zero. */
struct optap_memory_call {
    enum optap_runtime runtime;
    const char *name;
    optap_text caller;
    bool awaits_return;
};

struct optap_memory_note {
    enum optap_action action;
    enum optap_space space;
    const void *address;
    uint64_t bytes; /* zero when unknown */
    uint64_t value; /* see optap_memory_call_record, as for the owner */
    const void *owner;
};

OPTAP_EXPORT bool optap_checks_host_memory(void);
OPTAP_EXPORT void optap_note_memory(struct optap_memory_call *call, const struct optap_memory_note *note);

/* The trailing arguments fill a note, and are evaluated only when it is wanted. */
#define OPTAP_NOTE(call, ...)                                                                                   \
    (optap_checks_host_memory() ? optap_note_memory(call, &(struct optap_memory_note){.action = __VA_ARGS__}) \
                                : (void)0)

static inline void optap_note_return(struct optap_memory_call *call, int status) {
    if (call->awaits_return) OPTAP_NOTE(call, OPTAP_ACTION_RETURN, .value = (uint64_t)(int64_t)status);
}

/* ---- Copies and fills ---- */

/* a + b * c, or the most there can be. */
static inline uint64_t optap_add_product(uint64_t a, uint64_t b, uint64_t c) {
    __uint128_t sum = a + (__uint128_t)b * c;
    return sum >> 64 ? UINT64_MAX : (uint64_t)sum;
}

/* From the first byte of the first row to the last of the last. */
static inline uint64_t optap_span_of_rows(uint64_t pitch, uint64_t width, uint64_t height) {
    return width && height ? optap_add_product(width, pitch, height - 1) : 0;
}

/* One end of a copy or fill. With no bytes it is not noted, since it touches nothing. */
struct optap_end_of_copy {
    const void *address;
    uint64_t bytes;
};

static inline void optap_note_copy(struct optap_memory_call *call, enum optap_direction direction,
                                   struct optap_end_of_copy to, struct optap_end_of_copy from) {
    enum optap_space target = OPTAP_SPACE_DEVICE, source = OPTAP_SPACE_DEVICE;
    if (direction == OPTAP_DIRECTION_UNKNOWN) target = source = OPTAP_SPACE_ANY;
    if (direction == OPTAP_DIRECTION_HOST_TO_HOST || direction == OPTAP_DIRECTION_HOST_TO_DEVICE)
        source = OPTAP_SPACE_HOST;
    if (direction == OPTAP_DIRECTION_HOST_TO_HOST || direction == OPTAP_DIRECTION_DEVICE_TO_HOST)
        target = OPTAP_SPACE_HOST;
    if (from.bytes) OPTAP_NOTE(call, OPTAP_ACTION_READ, source, from.address, from.bytes);
    if (to.bytes) OPTAP_NOTE(call, OPTAP_ACTION_WRITE, target, to.address, to.bytes);
}

/* The last arguments of optap_note_copy. */
#define OPTAP_END(address, bytes) ((struct optap_end_of_copy){address, bytes})
#define OPTAP_NO_END OPTAP_END(NULL, 0)
#define OPTAP_ROWS(address, pitch, width, height) OPTAP_END(address, optap_span_of_rows(pitch, width, height))
