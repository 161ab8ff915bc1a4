/* From a task definition to its queue entry. dsa.py does the same for Python, and a test compares the two. */
#include <string.h>

#include "dsa.h"

#define KERNEL_CREDIT 100
#define SET_WORDS(entry, field, value) \
    ((entry).field##Low = (uint32_t)(value), (entry).field##High = (uint32_t)((value) >> 32))

_Static_assert(sizeof(rtStarsDsaSqe_t) == 64, "a queue entry");

static uint64_t address_in(optapDsaBuffers buffers, size_t place) { return (uintptr_t)buffers.addresses[place]; }

static bool read_operand(bool by_value, optapDsaImmediate immediate, uint64_t address, uint64_t *operand) {
    *operand = by_value ? 0 : address;
    if (!by_value || !immediate.value) return true;
    if (immediate.bytes > sizeof *operand) return false;
    memcpy(operand, immediate.value, immediate.bytes);
    return true;
}

static bool fits(optapDsaField field, unsigned bits) { return !field.isGiven || field.value >> bits == 0; }
static uint32_t given_or(optapDsaField field, uint32_t usual) { return field.isGiven ? field.value : usual; }

optapDsaViolation optapDsaBuild(const optapDsaDefinition *definition, optapDsaTask *task) {
    optapDsaBuffers inputs = definition->inputs, workspaces = definition->workspaces;
    if (definition->outputs.count != 1) return OPTAP_DSA_NOT_ONE_OUTPUT;
    if (workspaces.count == 0) return OPTAP_DSA_NO_WORKSPACE;
    if (inputs.count < 3) return OPTAP_DSA_TOO_FEW_INPUTS;
    if ((unsigned)definition->distribution > OPTAP_DSA_TRUNCATED_NORMAL) return OPTAP_DSA_UNKNOWN_DISTRIBUTION;
    if ((unsigned)definition->dtype > OPTAP_DSA_FLOAT32) return OPTAP_DSA_UNKNOWN_DTYPE;
    if (!fits(definition->entryType, 6) || !fits(definition->start, 1) || !fits(definition->algorithm, 3) ||
        !fits(definition->validBitmap, 5) || !fits(definition->immediateBitmap, 7))
        return OPTAP_DSA_FIELD_TOO_WIDE;

    bool has_input2 = inputs.count == 5 || (inputs.count == 4 && workspaces.count == 2);
    bool by_value = definition->input1.value;
    uint64_t count, seed, input1, input2 = 0;
    if (!read_operand(definition->count.value, definition->count, address_in(inputs, 0), &count) ||
        !read_operand(definition->seed.value, definition->seed, address_in(inputs, 1), &seed) ||
        !read_operand(by_value, definition->input1, address_in(inputs, 2), &input1) ||
        (has_input2 && !read_operand(by_value, definition->input2, address_in(inputs, 3), &input2)))
        return OPTAP_DSA_IMMEDIATE_TOO_LONG;

    unsigned used = parameters_of(definition->distribution);
    unsigned immediates =
        (by_value ? used : 0) | (definition->seed.value ? SEED : 0) | (definition->count.value ? COUNT : 0);
    rtStarsDsaSqe_t entry = {
        .sqeHeader.type = given_or(definition->entryType, DSA_ENTRY_TYPE),
        .start = given_or(definition->start, 1),
        .functionType = definition->distribution,
        .dataType = definition->dtype,
        .algoType = given_or(definition->algorithm, 0),
        .paramVldBitmap = given_or(definition->validBitmap, used),
        .paramAddrValBitmap = given_or(definition->immediateBitmap, immediates),
        .kernelCredit = KERNEL_CREDIT,
    };
    uint64_t state = workspaces.count == 2 ? address_in(workspaces, 0) : address_in(inputs, inputs.count - 1);
    SET_WORDS(entry, dsaCfgResultAddr, address_in(definition->outputs, 0));
    SET_WORDS(entry, dsaCfgStateAddr, state);
    SET_WORDS(entry, dsaCfgParamAddr, address_in(workspaces, workspaces.count - 1));
    SET_WORDS(entry, dsaCfgSeed, seed);
    SET_WORDS(entry, dsaCfgNumber, count);
    *task = (optapDsaTask){entry, {input1, input2}, (1 + has_input2) * sizeof(uint64_t)};
    return OPTAP_DSA_OK;
}
