/* Builds the queue entry of a random number task, for rtStarsTaskLaunchWithFlag. Provisional. */
#pragma once

#include "runtime/rt.h"

OPTAP_BEGIN_API

typedef enum {
    OPTAP_DSA_BITMASK,
    OPTAP_DSA_UNIFORM,
    OPTAP_DSA_NORMAL,
    OPTAP_DSA_TRUNCATED_NORMAL,
} optapDsaDistribution;

typedef enum {
    OPTAP_DSA_INT32,
    OPTAP_DSA_INT64,
    OPTAP_DSA_UINT32,
    OPTAP_DSA_UINT64,
    OPTAP_DSA_BFLOAT16,
    OPTAP_DSA_FLOAT16,
    OPTAP_DSA_FLOAT32,
} optapDsaDtype;

typedef enum {
    OPTAP_DSA_OK,
    OPTAP_DSA_NOT_ONE_OUTPUT,
    OPTAP_DSA_NO_WORKSPACE,
    OPTAP_DSA_TOO_FEW_INPUTS,
    OPTAP_DSA_IMMEDIATE_TOO_LONG,
    OPTAP_DSA_UNKNOWN_DISTRIBUTION,
    OPTAP_DSA_UNKNOWN_DTYPE,
    OPTAP_DSA_FIELD_TOO_WIDE = 8,
} optapDsaViolation;

typedef struct {
    void *const *addresses; /* on the device */
    size_t count;
} optapDsaBuffers;

/* At most 8 bytes. Left empty, the operand is read from its input's address instead. */
typedef struct {
    const void *value;
    size_t bytes;
} optapDsaImmediate;

/* A field that goes into the entry as it is. Left empty, it has its usual value. */
typedef struct {
    uint32_t isGiven, value;
} optapDsaField;

#define OPTAP_DSA_FIELD(value) {1, (value)}

typedef struct {
    optapDsaDistribution distribution;
    optapDsaDtype dtype;    /* of input1 */
    optapDsaBuffers inputs; /* count, seed, input1, then input2 and the counter where there are such */
    optapDsaBuffers outputs, workspaces;
    optapDsaImmediate count, seed;
    optapDsaImmediate input1; /* the dropout ratio, minimum or mean */
    optapDsaImmediate input2; /* the maximum or deviation; an immediate exactly when input1 is */
    optapDsaField entryType;       /* 15 */
    optapDsaField start;           /* 1 */
    optapDsaField algorithm;       /* 0, Philox */
    optapDsaField validBitmap;     /* the parameters in use: those of the distribution */
    optapDsaField immediateBitmap; /* the operands that are no addresses: those given above */
} optapDsaDefinition;

typedef struct {
    rtStarsDsaSqe_t entry;
    uint64_t parameters[2]; /* input1 and input2: copy them to the last workspace before the launch */
    size_t parameterBytes;
} optapDsaTask;

/* Gives the first rule that the definition breaks, and then leaves `task` alone. */
optapDsaViolation optapDsaBuild(const optapDsaDefinition *definition, optapDsaTask *task);

OPTAP_END_API
