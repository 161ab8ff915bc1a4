/* The random number unit: takes a queue entry or a description of one, and fills its output. */
#include <string.h>

#include "control.h"
#include "dsa.h"

#define WORDS(entry, field) ((uint64_t)(entry)->field##High << 32 | (entry)->field##Low)

static bool read_device(uint64_t address, size_t bytes, uint64_t *value) {
    *value = 0;
    if (bytes_from(address) < bytes) return false;
    memcpy(value, (const void *)address, bytes);
    return true;
}

/* Replaces an operand that is an address by what it points to. */
static bool resolve(const rtStarsDsaSqe_t *entry, unsigned bit, size_t bytes, uint64_t *operand) {
    return entry->paramAddrValBitmap & bit || read_device(*operand, bytes, operand);
}

static bool read_draw(const rtStarsDsaSqe_t *entry, struct draw *draw) {
    *draw = (struct draw){entry->functionType, entry->dataType, .seed = WORDS(entry, dsaCfgSeed),
                          .count = WORDS(entry, dsaCfgNumber)};
    if (!entry->start || entry->algoType || draw->distribution > OPTAP_DSA_TRUNCATED_NORMAL ||
        draw->dtype > OPTAP_DSA_FLOAT32 || entry->paramVldBitmap != parameters_of(draw->distribution))
        return false;
    uint64_t *parameter = draw->parameters, address = WORDS(entry, dsaCfgParamAddr);
    for (unsigned bit = RATIO; bit <= DEVIATION; bit <<= 1) {
        if (!(entry->paramVldBitmap & bit)) continue;
        if (!read_device(address, 8, parameter) || !resolve(entry, bit, dtype_bytes(draw->dtype), parameter))
            return false;
        parameter++, address += 8;
    }
    return resolve(entry, SEED, 8, &draw->seed) && resolve(entry, COUNT, 8, &draw->count);
}

static bool measure_output(const struct draw *draw, uint64_t *bytes) {
    *bytes = draw->count / 8 + (draw->count % 8 != 0);
    return draw->distribution == OPTAP_DSA_BITMASK ||
           !__builtin_mul_overflow(draw->count, dtype_bytes(draw->dtype), bytes);
}

/* Needs the lock. */
static rtError_t find_unit(rtStream_t handle, struct stream **stream) {
    return find_stream(handle, stream) ?: model()->dsa_rate ? RT_ERROR_NONE : ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
}

/* Advances the counter at `state`, and leaves only the numbers to be generated. Needs the lock. */
static bool schedule_draw(struct draw *draw, uint64_t state, uint64_t output, struct stream *stream) {
    uint64_t bytes;
    if (!read_device(state, 8, &draw->counter) || !measure_output(draw, &bytes) || bytes_from(output) < bytes)
        return false;
    uint64_t next_counter = draw->counter + draw->count;
    memcpy((void *)state, &next_counter, sizeof next_counter);
    report_written(state, sizeof next_counter);
    report_written(output, bytes);
    schedule(stream, (double)draw->count / model()->dsa_rate);
    return true;
}

rtError_t rtStarsTaskLaunchWithFlag(const void *bytes, uint32_t length, rtStream_t handle, uint32_t flags) {
    (void)flags;
    rtStarsDsaSqe_t entry;
    if (!bytes || length != sizeof entry) return ACL_ERROR_RT_PARAM_INVALID;
    memcpy(&entry, bytes, sizeof entry);
    uint64_t output = WORDS(&entry, dsaCfgResultAddr);
    struct draw draw;
    {
        LOCKED;
        struct stream *stream;
        rtError_t error = find_unit(handle, &stream);
        if (error || entry.sqeHeader.type != DSA_ENTRY_TYPE) return error ?: ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
        if (!read_draw(&entry, &draw) || !schedule_draw(&draw, WORDS(&entry, dsaCfgStateAddr), output, stream))
            return ACL_ERROR_RT_PARAM_INVALID;
    }
    generate(&draw, (void *)output);
    return RT_ERROR_NONE;
}

rtError_t rtStarsTaskLaunch(const void *entry, uint32_t length, rtStream_t stream) {
    return rtStarsTaskLaunchWithFlag(entry, length, stream, 0);
}

rtError_t rtGeneralCtrl(uintptr_t *values, uint32_t count, uint32_t type) {
    bool has_flags = type == RT_GNL_CTRL_TYPE_STARS_TSK_FLAG;
    if (!has_flags && type != RT_GNL_CTRL_TYPE_STARS_TSK) return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    if (!values || count != 3u + has_flags) return ACL_ERROR_RT_PARAM_INVALID;
    return rtStarsTaskLaunch((const void *)values[0], (uint32_t)values[1], (rtStream_t)values[2]);
}

/* ---- From a description ---- */

static bool read_described(const aclrtRandomParaInfo *operand, size_t bytes, uint64_t *value) {
    *value = 0;
    size_t most = operand->isAddr ? sizeof *value : bytes;
    if (operand->isAddr > 1 || !operand->size || operand->size > most) return false;
    memcpy(value, operand->valueOrAddr, operand->size);
    return !operand->isAddr || read_device(*value, bytes, value);
}

static bool read_description(const aclrtRandomNumTaskInfo *task, struct draw *draw) {
    static const aclDataType dtypes[] = {ACL_INT32, ACL_INT64, ACL_UINT32, ACL_UINT64,
                                         ACL_BF16, ACL_FLOAT16, ACL_FLOAT};
    *draw = (struct draw){.distribution = (optapDsaDistribution)task->randomNumFuncParaInfo.funcType};
    while (draw->dtype <= OPTAP_DSA_FLOAT32 && dtypes[draw->dtype] != task->dataType) draw->dtype++;
    if (draw->dtype > OPTAP_DSA_FLOAT32 || (unsigned)draw->distribution > OPTAP_DSA_TRUNCATED_NORMAL ||
        (draw->distribution != OPTAP_DSA_UNIFORM && draw->dtype < OPTAP_DSA_BFLOAT16))
        return false;
    const aclrtUniformDisInfo *pair = &task->randomNumFuncParaInfo.paramInfo.uniformDisInfo; /* all lie alike */
    unsigned bytes = dtype_bytes(draw->dtype);
    return read_described(&pair->min, bytes, &draw->parameters[0]) &&
           (draw->distribution == OPTAP_DSA_BITMASK || read_described(&pair->max, bytes, &draw->parameters[1])) &&
           read_described(&task->randomSeed, 8, &draw->seed) && read_described(&task->randomNum, 8, &draw->count);
}

aclError launch_described_draw(const aclrtRandomNumTaskInfo *task, aclrtStream handle) {
    if (!task) return ACL_ERROR_INVALID_PARAM;
    struct draw draw;
    {
        LOCKED;
        struct stream *stream;
        rtError_t error = find_unit(handle, &stream);
        if (error) return error;
        if (!read_description(task, &draw) ||
            !schedule_draw(&draw, (uintptr_t)task->randomCounterAddr, (uintptr_t)task->randomResultAddr, stream))
            return ACL_ERROR_RT_PARAM_INVALID;
    }
    generate(&draw, task->randomResultAddr);
    return ACL_SUCCESS;
}
