/* The part of the low-level Ascend runtime that optap's simulated one provides, for building without CANN.
 * Names, values and layouts are those of CANN. Structures that the simulation never reads are `void *`. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../acl/error_codes/rt_error_codes.h"
#include "../optap_api.h"

OPTAP_BEGIN_API

typedef int32_t rtError_t;
typedef void *rtContext_t, *rtStream_t, *rtEvent_t, *rtBinHandle, *rtFuncHandle, *rtArgsHandle;

#define RT_ERROR_NONE 0

/* ---- Devices and contexts ---- */

typedef enum {
    RT_LIMIT_TYPE_LOW_POWER_TIMEOUT,
    RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE,
    RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE,
    RT_LIMIT_TYPE_STACK_SIZE,
} rtLimitType_t;

rtError_t rtGetDeviceCount(int32_t *count);
rtError_t rtGetSocVersion(char *name, uint32_t room);
rtError_t rtGetAiCoreCount(uint32_t *count);
rtError_t rtsDeviceGetInfo(uint32_t device, int attribute, int64_t *value);
rtError_t rtSetDevice(int32_t device);
rtError_t rtSetDeviceEx(int32_t device);
rtError_t rtGetDevice(int32_t *device);
rtError_t rtDeviceReset(int32_t device);
rtError_t rtDeviceResetForce(int32_t device);
rtError_t rtDeviceSetLimit(int32_t device, rtLimitType_t limit, uint32_t value);
rtError_t rtDeviceSynchronize(void);
rtError_t rtDeviceSynchronizeWithTimeout(int32_t timeout_ms);
rtError_t rtCtxCreate(rtContext_t *context, uint32_t flags, int32_t device);
rtError_t rtCtxCreateEx(rtContext_t *context, uint32_t flags, int32_t device);
rtError_t rtCtxDestroy(rtContext_t context);
rtError_t rtCtxDestroyEx(rtContext_t context);
rtError_t rtCtxSetCurrent(rtContext_t context);
rtError_t rtCtxGetCurrent(rtContext_t *context);

/* ---- Memory and copies ---- */

#define RT_MEMORY_DEFAULT 0x0u
#define RT_MEMORY_HBM 0x2u

typedef enum {
    RT_MEMCPY_HOST_TO_HOST,
    RT_MEMCPY_HOST_TO_DEVICE,
    RT_MEMCPY_DEVICE_TO_HOST,
    RT_MEMCPY_DEVICE_TO_DEVICE,
    RT_MEMCPY_HOST_TO_DEVICE_EX = 6,
    RT_MEMCPY_DEVICE_TO_HOST_EX,
    RT_MEMCPY_DEFAULT,
    RT_MEMCPY_RESERVED,
} rtMemcpyKind_t;

rtError_t rtMalloc(void **memory, uint64_t bytes, uint32_t type, uint16_t module);
rtError_t rtFree(void *memory);
rtError_t rtMallocHost(void **memory, uint64_t bytes, uint16_t module);
rtError_t rtFreeHost(void *memory);
rtError_t rtMemGetInfo(size_t *free_bytes, size_t *total_bytes);
rtError_t rtMemcpy(void *to, uint64_t room, const void *from, uint64_t bytes, rtMemcpyKind_t kind);
rtError_t rtMemcpyAsync(void *to, uint64_t room, const void *from, uint64_t bytes, rtMemcpyKind_t kind,
                        rtStream_t stream);
rtError_t rtMemcpy2d(void *to, uint64_t to_pitch, const void *from, uint64_t from_pitch, uint64_t width,
                     uint64_t height, rtMemcpyKind_t kind);
rtError_t rtMemcpy2dAsync(void *to, uint64_t to_pitch, const void *from, uint64_t from_pitch, uint64_t width,
                          uint64_t height, rtMemcpyKind_t kind, rtStream_t stream);
rtError_t rtMemset(void *to, uint64_t room, uint32_t value, uint64_t bytes);
rtError_t rtMemsetAsync(void *to, uint64_t room, uint32_t value, uint64_t bytes, rtStream_t stream);

/* ---- Streams and events ---- */

#define RT_EVENT_TIME_LINE 0x8u

rtError_t rtStreamCreate(rtStream_t *stream, int32_t priority);
rtError_t rtStreamCreateWithFlags(rtStream_t *stream, int32_t priority, uint32_t flags);
rtError_t rtStreamDestroy(rtStream_t stream);
rtError_t rtStreamDestroyForce(rtStream_t stream);
rtError_t rtStreamSynchronize(rtStream_t stream);
rtError_t rtStreamSynchronizeWithTimeout(rtStream_t stream, int32_t timeout_ms);
rtError_t rtStreamQuery(rtStream_t stream);
rtError_t rtGetStreamId(rtStream_t stream, int32_t *id);
rtError_t rtStreamWaitEvent(rtStream_t stream, rtEvent_t event);
rtError_t rtStreamGetCaptureInfo(rtStream_t stream, int *status, void **graph);
rtError_t rtEventCreate(rtEvent_t *event);
rtError_t rtEventCreateWithFlag(rtEvent_t *event, uint32_t flags);
rtError_t rtEventCreateExWithFlag(rtEvent_t *event, uint32_t flags);
rtError_t rtEventDestroy(rtEvent_t event);
rtError_t rtEventRecord(rtEvent_t event, rtStream_t stream);
rtError_t rtEventReset(rtEvent_t event, rtStream_t stream);
rtError_t rtEventQuery(rtEvent_t event);
rtError_t rtEventQueryStatus(rtEvent_t event, int *complete);
rtError_t rtEventSynchronize(rtEvent_t event);
rtError_t rtEventSynchronizeWithTimeout(rtEvent_t event, int32_t timeout_ms);
rtError_t rtEventElapsedTime(float *ms, rtEvent_t start, rtEvent_t end);
rtError_t rtEventGetTimeStamp(uint64_t *us, rtEvent_t event);

/* ---- Binaries and launches ---- */

#define RT_DEV_BINARY_MAGIC_ELF 0x43554245u
#define RT_DEV_BINARY_MAGIC_ELF_AIVEC 0x41415246u
#define RT_DEV_BINARY_MAGIC_ELF_AICUBE 0x41494343u
#define RT_DEV_BINARY_MAGIC_ELF_AICPU 0x41415243u

typedef struct {
    uint32_t magic, version;
    const void *data;
    uint64_t length;
} rtDevBinary_t;

typedef struct {
    void *args, *hostInputInfoPtr;
    uint32_t argsSize, tilingAddrOffset, tilingDataOffset;
    uint16_t hostInputInfoNum;
    uint8_t hasTiling, isNoNeedH2DCopy, reserved[4];
} rtArgsEx_t;

typedef struct {
    void *args, *hostInputInfoPtr, *kernelOffsetInfoPtr;
    uint32_t argsSize;
    uint16_t hostInputInfoNum, kernelOffsetInfoNum;
    uint32_t soNameAddrOffset, kernelNameAddrOffset;
    uint8_t isNoNeedH2DCopy, reserved[7];
} rtAicpuArgsEx_t;

rtError_t rtDevBinaryRegister(const rtDevBinary_t *image, rtBinHandle *binary);
rtError_t rtRegisterAllKernel(const rtDevBinary_t *image, rtBinHandle *binary);
rtError_t rtDevBinaryUnRegister(rtBinHandle binary);
rtError_t rtFunctionRegister(rtBinHandle binary, const void *stub, const char *name, const void *info, uint32_t mode);
rtError_t rtGetFunctionByName(const char *name, void **stub);
rtError_t rtsBinaryLoadFromFile(const char *path, const void *options, rtBinHandle *binary);
rtError_t rtsBinaryLoadFromData(const void *image, uint64_t bytes, const void *options, rtBinHandle *binary);
rtError_t rtBinaryUnLoad(rtBinHandle binary);
rtError_t rtsFuncGetByName(rtBinHandle binary, const char *name, rtFuncHandle *function);
rtError_t rtsFuncGetByEntry(rtBinHandle binary, uint64_t tiling_key, rtFuncHandle *function);
rtError_t rtsFuncGetName(rtFuncHandle function, uint32_t room, char *name);
rtError_t rtFunctionGetAttribute(rtFuncHandle function, int attribute, int64_t *value);
rtError_t rtsKernelArgsInit(rtFuncHandle function, rtArgsHandle *args);
rtError_t rtsKernelArgsAppend(rtArgsHandle args, void *value, size_t bytes, void **parameter);
rtError_t rtsKernelArgsFinalize(rtArgsHandle args);

rtError_t rtKernelLaunch(const void *stub, uint32_t blocks, void *args, uint32_t args_bytes, void *l2,
                         rtStream_t stream);
rtError_t rtKernelLaunchWithFlag(const void *stub, uint32_t blocks, rtArgsEx_t *args, void *l2, rtStream_t stream,
                                 uint32_t flags);
rtError_t rtKernelLaunchWithFlagV2(const void *stub, uint32_t blocks, rtArgsEx_t *args, void *l2, rtStream_t stream,
                                   uint32_t flags, const void *config);
rtError_t rtKernelLaunchWithHandle(rtBinHandle binary, uint64_t tiling_key, uint32_t blocks, rtArgsEx_t *args,
                                   void *l2, rtStream_t stream, const void *info);
rtError_t rtKernelLaunchWithHandleV2(rtBinHandle binary, uint64_t tiling_key, uint32_t blocks, rtArgsEx_t *args,
                                     void *l2, rtStream_t stream, const void *config);
rtError_t rtAicpuKernelLaunchExWithArgs(uint32_t type, const char *name, uint32_t blocks, const rtAicpuArgsEx_t *args,
                                        void *l2, rtStream_t stream, uint32_t flags);
rtError_t rtLaunchKernelByFuncHandleV3(rtFuncHandle function, uint32_t blocks, const rtArgsEx_t *args,
                                       rtStream_t stream, const void *config);
rtError_t rtsLaunchKernelWithDevArgs(rtFuncHandle function, uint32_t blocks, rtStream_t stream, void *config,
                                     const void *args, uint32_t args_bytes, void *reserved);
rtError_t rtsLaunchKernelWithHostArgs(rtFuncHandle function, uint32_t blocks, rtStream_t stream, void *config,
                                      void *args, uint32_t args_bytes, void *placeholders, uint32_t placeholder_count);
rtError_t rtsLaunchKernelWithConfig(rtFuncHandle function, uint32_t blocks, rtStream_t stream, void *config,
                                    rtArgsHandle args, void *reserved);
rtError_t rtLaunchKernelWithArgsArray(void *function, uint32_t blocks, rtStream_t stream, void *config, void **args);

/* ---- Random number tasks: optap_dsa.h builds their entries ---- */

typedef struct __attribute__((packed)) {
    uint8_t type : 6, l1Lock : 1, l1Unlock : 1;
    uint8_t ie : 2, preP : 2, postP : 2, wrCqe : 1, reserved : 1;
    uint16_t blockDim, rtStreamId, taskId;
} rtStarsSqeHeader_t;

typedef struct __attribute__((packed)) {
    rtStarsSqeHeader_t sqeHeader;
    uint32_t start : 1, functionType : 3, dataType : 3, algoType : 3;
    uint32_t paramVldBitmap : 5, paramAddrValBitmap : 7, reserved0 : 10;
    uint16_t sqeIndex;
    uint8_t kernelCredit, reserved1;
    uint32_t dsaCfgResultAddrLow, dsaCfgResultAddrHigh, dsaCfgStateAddrLow, dsaCfgStateAddrHigh;
    uint32_t dsaCfgParamAddrLow, dsaCfgParamAddrHigh, dsaCfgSeedLow, dsaCfgSeedHigh;
    uint32_t dsaCfgNumberLow, dsaCfgNumberHigh, reserved2[2];
} rtStarsDsaSqe_t;

rtError_t rtStarsTaskLaunch(const void *entry, uint32_t bytes, rtStream_t stream);
rtError_t rtStarsTaskLaunchWithFlag(const void *entry, uint32_t bytes, rtStream_t stream, uint32_t flags);

/* Calls one of those two, with its parameters in `values`. */
enum { RT_GNL_CTRL_TYPE_STARS_TSK = 6, RT_GNL_CTRL_TYPE_STARS_TSK_FLAG = 11 };
rtError_t rtGeneralCtrl(uintptr_t *values, uint32_t count, uint32_t type);

OPTAP_END_API
