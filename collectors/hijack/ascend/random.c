/* Hooks on the tasks that are launched as a raw queue entry. Those of the random number unit, the DSA, are kernels. */
#include <string.h>

#include "tasks.h"

#define DSA_ENTRY_TYPE 15

struct dsa_entry {
    uint8_t type : 6, : 2, header[7];
    uint32_t start : 1, distribution : 3, dtype : 3, : 13, seed_is_value : 1, count_is_value : 1, : 10;
    uint32_t credit;
    uint64_t output, state, parameters, seed, count, reserved; /* each is a low word and then a high word */
};

_Static_assert(sizeof(struct dsa_entry) == 64, "a queue entry");

static struct optap_kernel_record describe(const struct dsa_entry *entry) {
    static const char *const op_types[8] = {"DSAGenBitMask", "DSARandomUniform", "DSARandomNormal",
                                            "DSARandomTruncatedNormal"};
    optap_text name = optap_intern_string(op_types[entry->distribution] ?: "DSA");
    return (struct optap_kernel_record){
        .name = name,
        .op_type = name,
        .engine = OPTAP_ENGINE_DSA,
        .seed = entry->seed,
        .random_count = entry->count,
        .random = entry->distribution | entry->dtype << 3 | entry->seed_is_value << 6 | entry->count_is_value << 7,
    };
}

OPTAP_HOOK_FAMILY(raw_task, "rtStarsTaskLaunch rtStarsTaskLaunchWithFlag", 0,
                  (const void *bytes, uint32_t length, void *stream, word flags), (bytes, length, stream, flags)) {
    struct dsa_entry entry;
    if (!bytes || length != sizeof entry) return;
    memcpy(&entry, bytes, sizeof entry);
    if (entry.type != DSA_ENTRY_TYPE) return;
    struct task task = {.kind = RANDOM};
    begin_task(&task, stream);
    if (task.timer) task.work.kernel = describe(&entry);
    OPTAP_FORWARD(bytes, length, stream, flags);
    end_task(&task, call);
}
