/* Each AscendCL function once: FUNCTION(name, parameters, their names, the result of its Impl).
 * Included by the two layers, which define FUNCTION first. */

FUNCTION(aclInit, (const char *config_path), (config_path), initialize(true))
FUNCTION(aclFinalize, (void), (), initialize(false))
FUNCTION(aclsysGetCANNVersion, (aclCANNPackageName package, aclCANNPackageVersion *version), (package, version),
         tell_version(package, version))
FUNCTION(aclrtGetRunMode, (aclrtRunMode *mode), (mode), mode ? (*mode = ACL_HOST, 0) : ACL_ERROR_INVALID_PARAM)
FUNCTION(aclrtGetDeviceCount, (uint32_t *count), (count), rtGetDeviceCount((int32_t *)count))
FUNCTION(aclrtGetDeviceInfo, (uint32_t device, aclrtDevAttr attribute, int64_t *value), (device, attribute, value),
         rtsDeviceGetInfo(device, attribute, value))
FUNCTION(aclrtSetDevice, (int32_t device), (device), rtSetDevice(device))
FUNCTION(aclrtGetDevice, (int32_t *device), (device), rtGetDevice(device))
FUNCTION(aclrtResetDevice, (int32_t device), (device), rtDeviceReset(device))
FUNCTION(aclrtResetDeviceForce, (int32_t device), (device), rtDeviceResetForce(device))
FUNCTION(aclrtSynchronizeDevice, (void), (), rtDeviceSynchronize())
FUNCTION(aclrtSynchronizeDeviceWithTimeout, (int32_t ms), (ms), rtDeviceSynchronizeWithTimeout(ms))
FUNCTION(aclrtCreateContext, (void **context, int32_t device), (context, device), rtCtxCreateEx(context, 0, device))
FUNCTION(aclrtDestroyContext, (void *context), (context), rtCtxDestroyEx(context))
FUNCTION(aclrtSetCurrentContext, (void *context), (context), rtCtxSetCurrent(context))
FUNCTION(aclrtGetCurrentContext, (void **context), (context), rtCtxGetCurrent(context))

/* Settings for device code, of which none runs. */
FUNCTION(aclrtSetDeviceSatMode, (aclrtFloatOverflowMode mode), (mode), ACL_SUCCESS)
FUNCTION(aclrtSetStreamOverflowSwitch, (void *stream, uint32_t on), (stream, on), rtGetStreamId(stream, &(int32_t){0}))
FUNCTION(aclrtSetOpExecuteTimeOut, (uint32_t seconds), (seconds), ACL_SUCCESS)
FUNCTION(aclrtCtxSetSysParamOpt, (aclSysParamOpt option, int64_t value), (option, value), ACL_SUCCESS)
FUNCTION(aclrtSetSysParamOpt, (aclSysParamOpt option, int64_t value), (option, value), use_option(option, &value, true))
FUNCTION(aclrtGetSysParamOpt, (aclSysParamOpt option, int64_t *value), (option, value), use_option(option, value, false))

FUNCTION(aclrtMalloc, (void **out, size_t bytes, aclrtMemMallocPolicy policy), (out, bytes, policy),
         allocate(out, bytes, 32))
FUNCTION(aclrtMallocCached, (void **out, size_t bytes, aclrtMemMallocPolicy policy), (out, bytes, policy),
         allocate(out, bytes, 32))
FUNCTION(aclrtMallocAlign32, (void **out, size_t bytes, aclrtMemMallocPolicy policy), (out, bytes, policy),
         allocate(out, bytes, 0))
FUNCTION(aclrtMallocWithCfg, (void **out, size_t bytes, aclrtMemMallocPolicy policy, aclrtMallocConfig *config),
         (out, bytes, policy, config), rtMalloc(out, bytes, RT_MEMORY_DEFAULT, 0))
FUNCTION(aclrtFree, (void *memory), (memory), rtFree(memory))
FUNCTION(aclrtMallocHost, (void **out, size_t bytes), (out, bytes), rtMallocHost(out, bytes, 0))
FUNCTION(aclrtFreeHost, (void *memory), (memory), rtFreeHost(memory))
FUNCTION(aclrtGetMemInfo, (aclrtMemAttr attribute, size_t *unused, size_t *total), (attribute, unused, total),
         rtMemGetInfo(unused, total))
FUNCTION(aclrtMemcpy, (void *to, size_t room, const void *from, size_t bytes, aclrtMemcpyKind kind),
         (to, room, from, bytes, kind), rtMemcpy(to, room, from, bytes, rt_kind(kind)))
FUNCTION(aclrtMemcpyAsync, (void *to, size_t room, const void *from, size_t bytes, aclrtMemcpyKind kind, void *stream),
         (to, room, from, bytes, kind, stream), rtMemcpyAsync(to, room, from, bytes, rt_kind(kind), stream))
FUNCTION(aclrtMemcpy2d,
         (void *to, size_t to_pitch, const void *from, size_t pitch, size_t width, size_t height, aclrtMemcpyKind kind),
         (to, to_pitch, from, pitch, width, height, kind),
         rtMemcpy2d(to, to_pitch, from, pitch, width, height, rt_kind(kind)))
FUNCTION(aclrtMemcpy2dAsync,
         (void *to, size_t to_pitch, const void *from, size_t pitch, size_t width, size_t height, aclrtMemcpyKind kind,
          void *stream),
         (to, to_pitch, from, pitch, width, height, kind, stream),
         rtMemcpy2dAsync(to, to_pitch, from, pitch, width, height, rt_kind(kind), stream))
FUNCTION(aclrtMemset, (void *to, size_t room, int32_t value, size_t bytes), (to, room, value, bytes),
         rtMemset(to, room, (uint32_t)value, bytes))
FUNCTION(aclrtMemsetAsync, (void *to, size_t room, int32_t value, size_t bytes, void *stream),
         (to, room, value, bytes, stream), rtMemsetAsync(to, room, (uint32_t)value, bytes, stream))

FUNCTION(aclrtCreateStream, (void **stream), (stream), rtStreamCreate(stream, 0))
FUNCTION(aclrtCreateStreamWithConfig, (void **stream, uint32_t priority, uint32_t flags), (stream, priority, flags),
         rtStreamCreateWithFlags(stream, (int32_t)priority, flags))
FUNCTION(aclrtDestroyStream, (void *stream), (stream), rtStreamDestroy(stream))
FUNCTION(aclrtDestroyStreamForce, (void *stream), (stream), rtStreamDestroyForce(stream))
FUNCTION(aclrtSynchronizeStream, (void *stream), (stream), rtStreamSynchronize(stream))
FUNCTION(aclrtSynchronizeStreamWithTimeout, (void *stream, int32_t ms), (stream, ms),
         rtStreamSynchronizeWithTimeout(stream, ms))
FUNCTION(aclrtStreamQuery, (void *stream, aclrtStreamStatus *status), (stream, status), query_stream(stream, status))
FUNCTION(aclrtStreamGetId, (void *stream, int32_t *id), (stream, id), rtGetStreamId(stream, id))
FUNCTION(aclrtStreamWaitEvent, (void *stream, void *event), (stream, event), rtStreamWaitEvent(stream, event))
FUNCTION(aclmdlRICaptureGetInfo, (void *stream, aclmdlRICaptureStatus *status, void **graph), (stream, status, graph),
         rtStreamGetCaptureInfo(stream, (int *)status, graph))
FUNCTION(aclrtCreateEvent, (void **event), (event), rtEventCreate(event))
FUNCTION(aclrtCreateEventWithFlag, (void **event, uint32_t flags), (event, flags), rtEventCreateWithFlag(event, flags))
FUNCTION(aclrtCreateEventExWithFlag, (void **event, uint32_t flags), (event, flags),
         rtEventCreateExWithFlag(event, flags))
FUNCTION(aclrtDestroyEvent, (void *event), (event), rtEventDestroy(event))
FUNCTION(aclrtRecordEvent, (void *event, void *stream), (event, stream), rtEventRecord(event, stream))
FUNCTION(aclrtResetEvent, (void *event, void *stream), (event, stream), rtEventReset(event, stream))
FUNCTION(aclrtQueryEventStatus, (void *event, aclrtEventRecordedStatus *status), (event, status),
         rtEventQueryStatus(event, (int *)status))
FUNCTION(aclrtSynchronizeEvent, (void *event), (event), rtEventSynchronize(event))
FUNCTION(aclrtSynchronizeEventWithTimeout, (void *event, int32_t ms), (event, ms),
         rtEventSynchronizeWithTimeout(event, ms))
FUNCTION(aclrtEventElapsedTime, (float *ms, void *start, void *end), (ms, start, end),
         rtEventElapsedTime(ms, start, end))
FUNCTION(aclrtEventGetTimestamp, (void *event, uint64_t *us), (event, us), rtEventGetTimeStamp(us, event))

FUNCTION(aclrtBinaryLoadFromFile, (const char *path, aclrtBinaryLoadOptions *options, void **binary),
         (path, options, binary), rtsBinaryLoadFromFile(path, options, binary))
FUNCTION(aclrtBinaryLoadFromData, (const void *image, size_t bytes, const aclrtBinaryLoadOptions *options, void **out),
         (image, bytes, options, out), rtsBinaryLoadFromData(image, bytes, options, out))
FUNCTION(aclrtBinaryUnLoad, (void *binary), (binary), rtBinaryUnLoad(binary))
FUNCTION(aclrtBinaryGetFunction, (void *binary, const char *name, void **function), (binary, name, function),
         rtsFuncGetByName(binary, name, function))
FUNCTION(aclrtBinaryGetFunctionByEntry, (void *binary, uint64_t key, void **function), (binary, key, function),
         rtsFuncGetByEntry(binary, key, function))
FUNCTION(aclrtGetFunctionName, (void *function, uint32_t room, char *name), (function, room, name),
         rtsFuncGetName(function, room, name))
FUNCTION(aclrtGetFunctionAttribute, (void *function, aclrtFuncAttribute attribute, int64_t *value),
         (function, attribute, value), rtFunctionGetAttribute(function, attribute, value))
FUNCTION(aclrtKernelArgsInit, (void *function, void **args), (function, args), rtsKernelArgsInit(function, args))
FUNCTION(aclrtKernelArgsAppend, (void *args, void *value, size_t bytes, void **parameter),
         (args, value, bytes, parameter), rtsKernelArgsAppend(args, value, bytes, parameter))
FUNCTION(aclrtKernelArgsFinalize, (void *args), (args), rtsKernelArgsFinalize(args))
FUNCTION(aclrtLaunchKernel, (void *function, uint32_t blocks, const void *args, size_t bytes, void *stream),
         (function, blocks, args, bytes, stream),
         rtLaunchKernelByFuncHandleV3(function, blocks, &(rtArgsEx_t){.args = (void *)args, .argsSize = bytes}, stream,
                                      NULL))
FUNCTION(aclrtLaunchKernelV2,
         (void *function, uint32_t blocks, const void *args, size_t bytes, aclrtLaunchKernelCfg *config, void *stream),
         (function, blocks, args, bytes, config, stream),
         rtsLaunchKernelWithDevArgs(function, blocks, stream, config, args, bytes, NULL))
FUNCTION(aclrtLaunchKernelWithConfig,
         (void *function, uint32_t blocks, void *stream, aclrtLaunchKernelCfg *config, void *args, void *reserved),
         (function, blocks, stream, config, args, reserved),
         rtsLaunchKernelWithConfig(function, blocks, stream, config, args, reserved))
FUNCTION(aclrtLaunchKernelWithHostArgs,
         (void *function, uint32_t blocks, void *stream, aclrtLaunchKernelCfg *config, void *args, size_t bytes,
          aclrtPlaceHolderInfo *placeholders, size_t count),
         (function, blocks, stream, config, args, bytes, placeholders, count),
         rtsLaunchKernelWithHostArgs(function, blocks, stream, config, args, bytes, placeholders, count))
FUNCTION(aclrtLaunchKernelWithArgsArray,
         (void *function, uint32_t blocks, void *stream, aclrtLaunchKernelCfg *config, void **args),
         (function, blocks, stream, config, args), rtLaunchKernelWithArgsArray(function, blocks, stream, config, args))

#include "acl_control_functions.h"
