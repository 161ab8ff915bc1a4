/* What a kernel on optap's simulated Ascend runtime tells the sanitizer. Provisional.
 *
 *     optapSimSetBlock(block);
 *     OPTAP_REPORT(MSTX_DATA_COPY, MstxDataCopyDesc, .dst = local, .src = global, .lenBurst = 8, .nBurst = 1);
 *     OPTAP_REPORT(OPTAP_SET_FLAG, optapPipeFlag, MSTX_PIPE_MTE2, MSTX_PIPE_V, 0);
 *
 * The Mstx records have the ids, field names and layouts of the vendor's. A report only describes an instruction:
 * it moves no data, and never waits. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>

#include "optap_simulator.h"

OPTAP_BEGIN_API

/* In a kernel's host function, on the thread that it was called on: the reports that follow are this block's. */
void optapSimSetBlock(uint32_t block);

/* Does nothing without `optap run --sanitize`. A bad id, length or pointer is stored as an error record. */
void optapSimReport(uint32_t interfaceId, uint32_t length, const void *record, const char *file, uint32_t line);

OPTAP_END_API

/* The trailing arguments initialize a record of that type. */
#define OPTAP_REPORT(interfaceId, Type, ...)                                                 \
    do {                                                                                     \
        const Type optap_record = {__VA_ARGS__};                                             \
        optapSimReport(interfaceId, sizeof optap_record, &optap_record, __FILE__, __LINE__); \
    } while (0)

#define OPTAP_FUSE_SCOPE_START() optapSimReport(MSTX_FUSE_SCOPE_START, 0, NULL, __FILE__, __LINE__)
#define OPTAP_FUSE_SCOPE_END() optapSimReport(MSTX_FUSE_SCOPE_END, 0, NULL, __FILE__, __LINE__)

enum {
    MSTX_SET_CROSS_SYNC,       /* MstxCrossRecord */
    MSTX_WAIT_CROSS_SYNC,      /* MstxCrossRecord */
    MSTX_HCCL,                 /* MstxHcclRecord */
    MSTX_HCCLV,                /* MstxHcclRecordV */
    MSTX_CROSS_CORE_BARRIER,   /* MstxCrossCoreBarrier */
    MSTX_CROSS_CORE_SET_FLAG,  /* MstxCrossCoreSetFlag */
    MSTX_CROSS_CORE_WAIT_FLAG, /* MstxCrossCoreWaitFlag */
    MSTX_SIGNAL_SET,           /* MstxSignalSet */
    MSTX_SIGNAL_WAIT,          /* MstxSignalWait */
    MSTX_CROSS_NPU_BARRIER,    /* MstxCrossNpuBarrier */
    MSTX_FUSE_SCOPE_START = 1000,
    MSTX_FUSE_SCOPE_END,
    MSTX_VEC_UNARY_OP = 3000, /* MstxVecUnaryDesc */
    MSTX_VEC_BINARY_OP,       /* MstxVecBinaryDesc */
    MSTX_DATA_COPY = 4001,    /* MstxDataCopyDesc */
    MSTX_DATA_COPY_PAD,       /* MstxDataCopyPadDesc */

    /* Instructions that MSTX has no record for. */
    OPTAP_SET_FLAG = 0x10010, /* optapPipeFlag */
    OPTAP_WAIT_FLAG,          /* optapPipeFlag */
    OPTAP_PIPE_BARRIER,       /* uint32_t: a pipe */
    OPTAP_SET_MASK,           /* MstxVectorMask */
    OPTAP_SET_MASK_MODE,      /* uint32_t: a mask mode */
    OPTAP_SET_ATOMIC,         /* uint32_t: whether this block's later writes to global memory are atomic */
    OPTAP_LOAD,               /* optapScalarAccess */
    OPTAP_STORE,              /* optapScalarAccess */
};

enum { MSTX_PRIVATE, MSTX_GM, MSTX_L1, MSTX_L0A, MSTX_L0B, MSTX_L0C, MSTX_UB, MSTX_BT, MSTX_FB };
enum {
    MSTX_PIPE_S,
    MSTX_PIPE_V,
    MSTX_PIPE_M,
    MSTX_PIPE_MTE1,
    MSTX_PIPE_MTE2,
    MSTX_PIPE_MTE3,
    MSTX_PIPE_ALL,
    MSTX_PIPE_MTE4,
    MSTX_PIPE_MTE5,
    MSTX_PIPE_V2,
    MSTX_PIPE_FIX,
    MSTX_PIPE_S_CAL,
};
enum { MSTX_MASK_NORM, MSTX_MASK_COUNT, MSTX_MASK_FROM_REGISTER = 0xff };
enum { MSTX_EQ, MSTX_NE, MSTX_GT, MSTX_GE, MSTX_LT, MSTX_LE };
enum { MSTX_ALL_REDUCE, MSTX_ALL_GATHER, MSTX_REDUCE_SCATTER, MSTX_ALL_TO_ALL };

/* ---- Tensors ---- */

typedef struct {
    int32_t space;
    uint64_t addr, size; /* the size is in elements */
    uint8_t dataBits;
} MstxTensorDesc;

typedef struct {
    uint64_t mask0, mask1;
} MstxVectorMask;

typedef struct {
    uint8_t maskMode;
    MstxVectorMask mask;
    uint32_t reserveBufSize;
    bool useMask; /* or else the core's mask registers */
} MstxVecWrapper;

/* Strides are in blocks of 32 bytes. */
typedef struct {
    MstxTensorDesc dst, src;
    MstxVecWrapper wrapper;
    uint32_t blockNum, dstBlockStride, srcBlockStride, repeatTimes, dstRepeatStride, srcRepeatStride;
    char name[64];
} MstxVecUnaryDesc;

typedef struct {
    MstxTensorDesc dst, src0, src1;
    MstxVecWrapper wrapper;
    uint32_t blockNum, dstBlockStride, src0BlockStride, src1BlockStride;
    uint32_t repeatTimes, dstRepeatStride, src0RepeatStride, src1RepeatStride;
    char name[64];
} MstxVecBinaryDesc;

/* The length and the gaps are in blocks of 32 bytes. */
typedef struct {
    MstxTensorDesc dst, src;
    uint32_t lenBurst, nBurst, srcGap, dstGap;
    char name[64];
} MstxDataCopyDesc;

/* The length and a gap in global memory are in bytes, an on-chip gap in blocks, and the padding in elements. */
typedef struct {
    MstxTensorDesc dst, src;
    uint32_t lenBurst, nBurst, srcGap, dstGap, leftPad, rightPad;
    char name[64];
} MstxDataCopyPadDesc;

typedef struct {
    int32_t space;
    uint32_t bytes;
    uint64_t addr;
} optapScalarAccess;

/* ---- Collectives ---- */

typedef struct {
    uint64_t src, dst, srcCount, dstCount, srcStride, dstStride, srcRepeatStride, dstRepeatStride;
    uint64_t srcDataTypeSize, dstDataTypeSize;
    uint32_t repeat;
    int32_t rankDim, flagId; /* flagId says which collective */
} MstxHcclRecord;

typedef struct {
    uint64_t src, dst;
    const uint64_t *srcCount, *dstCount, *srcStride, *dstStride; /* rankDim of each */
    uint64_t srcRepeatStride, dstRepeatStride, srcDataTypeSize, dstDataTypeSize;
    uint32_t repeat;
    int32_t rankDim, flagId;
} MstxHcclRecordV;

/* ---- Synchronization ---- */

typedef struct {
    uint32_t srcPipe, dstPipe, eventId;
} optapPipeFlag;

typedef struct {
    uint64_t addr;
    uint16_t flagId;
    uint32_t pipe;
    bool isMore, isMerge;
} MstxCrossRecord;

typedef struct {
    uint32_t usedCoreNum;
    const uint32_t *usedCoreId;
    bool isAIVOnly, pipeBarrierAll;
} MstxCrossCoreBarrier;

typedef struct {
    int32_t eventId, peerCoreId;
    bool pipeBarrierAll;
} MstxCrossCoreSetFlag, MstxCrossCoreWaitFlag;

typedef struct {
    uint64_t addr;
    int64_t value;
} MstxSignalSet;

typedef struct {
    uint64_t addr;
    int64_t cmpValue;
    int32_t cmpOp;
} MstxSignalWait;

typedef struct {
    uint32_t usedDeviceNum;
    const uint32_t *usedDeviceId;
    uint32_t usedCoreNum;
    const uint32_t *usedCoreId;
    bool isAIVOnly, pipeBarrierAll;
} MstxCrossNpuBarrier;

/* ---- The vendor's layouts: each record's size, and where two of its fields lie ---- */

#if !defined(__cplusplus) && !defined(static_assert) /* an old C library */
#define static_assert _Static_assert
#endif

#define OPTAP_LAYOUT(Type, bytes, middle, middle_at, last, last_at)                                                \
    static_assert(sizeof(Type) == bytes && offsetof(Type, middle) == middle_at && offsetof(Type, last) == last_at, \
                  #Type)

OPTAP_LAYOUT(MstxTensorDesc, 32, addr, 8, dataBits, 24);
OPTAP_LAYOUT(MstxVecWrapper, 32, mask, 8, useMask, 28);
OPTAP_LAYOUT(MstxVecUnaryDesc, 184, blockNum, 96, name, 120);
OPTAP_LAYOUT(MstxVecBinaryDesc, 224, blockNum, 128, name, 160);
OPTAP_LAYOUT(MstxDataCopyDesc, 144, lenBurst, 64, name, 80);
OPTAP_LAYOUT(MstxDataCopyPadDesc, 152, leftPad, 80, name, 88);
OPTAP_LAYOUT(MstxHcclRecord, 96, dstDataTypeSize, 72, flagId, 88);
OPTAP_LAYOUT(MstxHcclRecordV, 96, dstStride, 40, flagId, 88);
OPTAP_LAYOUT(MstxCrossRecord, 24, pipe, 12, isMerge, 17);
OPTAP_LAYOUT(MstxCrossCoreBarrier, 24, usedCoreId, 8, pipeBarrierAll, 17);
OPTAP_LAYOUT(MstxCrossCoreSetFlag, 12, peerCoreId, 4, pipeBarrierAll, 8);
OPTAP_LAYOUT(MstxSignalSet, 16, addr, 0, value, 8);
OPTAP_LAYOUT(MstxSignalWait, 24, cmpValue, 8, cmpOp, 16);
OPTAP_LAYOUT(MstxCrossNpuBarrier, 40, usedCoreId, 24, pipeBarrierAll, 33);

#undef OPTAP_LAYOUT
