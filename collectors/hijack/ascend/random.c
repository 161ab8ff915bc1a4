/* Hooks on the tasks of the random number unit, the DSA, which are kernels. They come as a raw queue entry, or as a
 * description from which the runtime builds one. */
#include <string.h>

#include "tasks.h"

#define DSA_ENTRY_TYPE 15
#define UNKNOWN_CODE 7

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

static struct task begin_random(const struct dsa_entry *entry, void *stream) {
    struct task task = {.kind = RANDOM};
    begin_task(&task, stream);
    if (task.timer) task.work.kernel = describe(entry);
    return task;
}

/* ---- As a queue entry ---- */

static bool read_entry(const void *bytes, uint32_t length, struct dsa_entry *entry) {
    if (!bytes || length != sizeof *entry) return false;
    memcpy(entry, bytes, sizeof *entry);
    return entry->type == DSA_ENTRY_TYPE;
}

OPTAP_HOOK_FAMILY(raw_task, "rtStarsTaskLaunch rtStarsTaskLaunchWithFlag", 0,
                  (const void *bytes, uint32_t length, void *stream, word flags), (bytes, length, stream, flags)) {
    struct dsa_entry entry;
    if (!read_entry(bytes, length, &entry)) return;
    struct task task = begin_random(&entry, stream);
    OPTAP_FORWARD(bytes, length, stream, flags);
    end_task(&task, call);
}

/* The graph engine's way to those two, whose parameters are in `values`. The runtime's call to them is not seen. */
enum { CONTROL_RAW_TASK = 6, CONTROL_RAW_TASK_WITH_FLAG = 11 };

OPTAP_HOOK(rtGeneralCtrl, (const word *values, uint32_t count, uint32_t type), (values, count, type)) {
    struct dsa_entry entry;
    if ((type != CONTROL_RAW_TASK && type != CONTROL_RAW_TASK_WITH_FLAG) || !values || count < 3 ||
        !read_entry((const void *)values[0], (uint32_t)values[1], &entry))
        return;
    struct task task = begin_random(&entry, (void *)values[2]);
    OPTAP_FORWARD(values, count, type);
    end_task(&task, call);
}

/* ---- As a description, which is how the aclnn operators ask ---- */

struct operand {
    uint8_t is_address, value[8], bytes, reserved[6];
};

/* aclrtRandomNumTaskInfo, and rtRandomNumTaskInfo_t. */
struct description {
    uint32_t dtype, distribution;
    struct operand parameters[2];
    void *parameter_memory, *output, *counter;
    struct operand seed, count;
};

static uint64_t value_of(const struct operand *operand) {
    uint64_t value = 0;
    memcpy(&value, operand->value, operand->bytes < sizeof value ? operand->bytes : sizeof value);
    return value;
}

static uint32_t code_of_acl_dtype(uint32_t dtype) {
    static const uint32_t by_code[UNKNOWN_CODE] = {3, 9, 8, 10, 27, 1, 0};
    uint32_t code = 0;
    while (code < UNKNOWN_CODE && by_code[code] != dtype) code++;
    return code;
}

/* Read before the call, since AscendCL overwrites the caller's dtype with the runtime's code for it. */
OPTAP_HOOK_FAMILY(described_task, "rtsLaunchRandomNumTask" ACL(aclrtRandomNumAsync), 0,
                  (const struct description *asked, void *stream, word reserved), (asked, stream, reserved)) {
    if (!asked) return;
    struct dsa_entry entry = {
        .distribution = asked->distribution,
        .dtype = call->name[0] == 'a' ? code_of_acl_dtype(asked->dtype) : asked->dtype,
        .seed_is_value = !asked->seed.is_address,
        .count_is_value = !asked->count.is_address,
        .seed = value_of(&asked->seed),
        .count = value_of(&asked->count),
    };
    struct task task = begin_random(&entry, stream);
    OPTAP_FORWARD(asked, stream, reserved);
    end_task(&task, call);
}
