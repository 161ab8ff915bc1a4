/* Each AscendCL function once: OPTAP_FN(name, parameters, their names, what the simulated runtime does for it).
 * acl.h makes prototypes of these, and the runtime's two upper layers make its functions. */

OPTAP_FN(aclInit, (const char *config_path), (config_path), initialize(true))
OPTAP_FN(aclFinalize, (void), (), initialize(false))
OPTAP_FN(aclsysGetCANNVersion, (aclCANNPackageName package, aclCANNPackageVersion *version), (package, version),
         tell_version(package, version))
OPTAP_FN(aclrtGetRunMode, (aclrtRunMode *mode), (mode), mode ? (*mode = ACL_HOST, 0) : ACL_ERROR_INVALID_PARAM)
OPTAP_FN(aclrtGetDeviceCount, (uint32_t *count), (count), rtGetDeviceCount((int32_t *)count))
OPTAP_FN(aclrtGetDeviceInfo, (uint32_t device, aclrtDevAttr attribute, int64_t *value), (device, attribute, value),
         rtsDeviceGetInfo(device, attribute, value))
OPTAP_FN(aclrtSetDevice, (int32_t device), (device), rtSetDevice(device))
OPTAP_FN(aclrtGetDevice, (int32_t *device), (device), rtGetDevice(device))
OPTAP_FN(aclrtResetDevice, (int32_t device), (device), rtDeviceReset(device))
OPTAP_FN(aclrtResetDeviceForce, (int32_t device), (device), rtDeviceResetForce(device))
OPTAP_FN(aclrtSynchronizeDevice, (void), (), rtDeviceSynchronize())
OPTAP_FN(aclrtSynchronizeDeviceWithTimeout, (int32_t ms), (ms), rtDeviceSynchronizeWithTimeout(ms))
OPTAP_FN(aclrtCreateContext, (void **context, int32_t device), (context, device), rtCtxCreateEx(context, 0, device))
OPTAP_FN(aclrtDestroyContext, (void *context), (context), rtCtxDestroyEx(context))
OPTAP_FN(aclrtSetCurrentContext, (void *context), (context), rtCtxSetCurrent(context))
OPTAP_FN(aclrtGetCurrentContext, (void **context), (context), rtCtxGetCurrent(context))

/* Settings for device code, of which none runs. */
OPTAP_FN(aclrtSetDeviceSatMode, (aclrtFloatOverflowMode mode), (mode), ACL_SUCCESS)
OPTAP_FN(aclrtSetStreamOverflowSwitch, (void *stream, uint32_t on), (stream, on), rtGetStreamId(stream, &(int32_t){0}))
OPTAP_FN(aclrtSetOpExecuteTimeOut, (uint32_t seconds), (seconds), ACL_SUCCESS)
OPTAP_FN(aclrtCtxSetSysParamOpt, (aclSysParamOpt option, int64_t value), (option, value), ACL_SUCCESS)
OPTAP_FN(aclrtSetSysParamOpt, (aclSysParamOpt option, int64_t value), (option, value), use_option(option, &value, true))
OPTAP_FN(aclrtGetSysParamOpt, (aclSysParamOpt option, int64_t *value), (option, value), use_option(option, value, false))

OPTAP_FN(aclrtMalloc, (void **out, size_t bytes, aclrtMemMallocPolicy policy), (out, bytes, policy),
         allocate(out, bytes, 32))
OPTAP_FN(aclrtMallocCached, (void **out, size_t bytes, aclrtMemMallocPolicy policy), (out, bytes, policy),
         allocate(out, bytes, 32))
OPTAP_FN(aclrtMallocAlign32, (void **out, size_t bytes, aclrtMemMallocPolicy policy), (out, bytes, policy),
         allocate(out, bytes, 0))
OPTAP_FN(aclrtMallocWithCfg, (void **out, size_t bytes, aclrtMemMallocPolicy policy, aclrtMallocConfig *config),
         (out, bytes, policy, config), rtMalloc(out, bytes, RT_MEMORY_DEFAULT, 0))
OPTAP_FN(aclrtFree, (void *memory), (memory), rtFree(memory))
OPTAP_FN(aclrtMallocHost, (void **out, size_t bytes), (out, bytes), rtMallocHost(out, bytes, 0))
OPTAP_FN(aclrtFreeHost, (void *memory), (memory), rtFreeHost(memory))
OPTAP_FN(aclrtGetMemInfo, (aclrtMemAttr attribute, size_t *unused, size_t *total), (attribute, unused, total),
         rtMemGetInfo(unused, total))
OPTAP_FN(aclrtMemcpy, (void *to, size_t room, const void *from, size_t bytes, aclrtMemcpyKind kind),
         (to, room, from, bytes, kind), rtMemcpy(to, room, from, bytes, rt_kind(kind)))
OPTAP_FN(aclrtMemcpyAsync, (void *to, size_t room, const void *from, size_t bytes, aclrtMemcpyKind kind, void *stream),
         (to, room, from, bytes, kind, stream), rtMemcpyAsync(to, room, from, bytes, rt_kind(kind), stream))
OPTAP_FN(aclrtMemcpy2d,
         (void *to, size_t to_pitch, const void *from, size_t pitch, size_t width, size_t height, aclrtMemcpyKind kind),
         (to, to_pitch, from, pitch, width, height, kind),
         rtMemcpy2d(to, to_pitch, from, pitch, width, height, rt_kind(kind)))
OPTAP_FN(aclrtMemcpy2dAsync,
         (void *to, size_t to_pitch, const void *from, size_t pitch, size_t width, size_t height, aclrtMemcpyKind kind,
          void *stream),
         (to, to_pitch, from, pitch, width, height, kind, stream),
         rtMemcpy2dAsync(to, to_pitch, from, pitch, width, height, rt_kind(kind), stream))
OPTAP_FN(aclrtMemset, (void *to, size_t room, int32_t value, size_t bytes), (to, room, value, bytes),
         rtMemset(to, room, (uint32_t)value, bytes))
OPTAP_FN(aclrtMemsetAsync, (void *to, size_t room, int32_t value, size_t bytes, void *stream),
         (to, room, value, bytes, stream), rtMemsetAsync(to, room, (uint32_t)value, bytes, stream))

OPTAP_FN(aclrtCreateStream, (void **stream), (stream), rtStreamCreate(stream, 0))
OPTAP_FN(aclrtCreateStreamWithConfig, (void **stream, uint32_t priority, uint32_t flags), (stream, priority, flags),
         rtStreamCreateWithFlags(stream, (int32_t)priority, flags))
OPTAP_FN(aclrtDestroyStream, (void *stream), (stream), rtStreamDestroy(stream))
OPTAP_FN(aclrtDestroyStreamForce, (void *stream), (stream), rtStreamDestroyForce(stream))
OPTAP_FN(aclrtSynchronizeStream, (void *stream), (stream), rtStreamSynchronize(stream))
OPTAP_FN(aclrtSynchronizeStreamWithTimeout, (void *stream, int32_t ms), (stream, ms),
         rtStreamSynchronizeWithTimeout(stream, ms))
OPTAP_FN(aclrtStreamQuery, (void *stream, aclrtStreamStatus *status), (stream, status), query_stream(stream, status))
OPTAP_FN(aclrtStreamGetId, (void *stream, int32_t *id), (stream, id), rtGetStreamId(stream, id))
OPTAP_FN(aclrtStreamWaitEvent, (void *stream, void *event), (stream, event), rtStreamWaitEvent(stream, event))
OPTAP_FN(aclmdlRICaptureGetInfo, (void *stream, aclmdlRICaptureStatus *status, void **graph), (stream, status, graph),
         rtStreamGetCaptureInfo(stream, (int *)status, graph))
OPTAP_FN(aclrtCreateEvent, (void **event), (event), rtEventCreate(event))
OPTAP_FN(aclrtCreateEventWithFlag, (void **event, uint32_t flags), (event, flags), rtEventCreateWithFlag(event, flags))
OPTAP_FN(aclrtCreateEventExWithFlag, (void **event, uint32_t flags), (event, flags),
         rtEventCreateExWithFlag(event, flags))
OPTAP_FN(aclrtDestroyEvent, (void *event), (event), rtEventDestroy(event))
OPTAP_FN(aclrtRecordEvent, (void *event, void *stream), (event, stream), rtEventRecord(event, stream))
OPTAP_FN(aclrtResetEvent, (void *event, void *stream), (event, stream), rtEventReset(event, stream))
OPTAP_FN(aclrtQueryEventStatus, (void *event, aclrtEventRecordedStatus *status), (event, status),
         rtEventQueryStatus(event, (int *)status))
OPTAP_FN(aclrtSynchronizeEvent, (void *event), (event), rtEventSynchronize(event))
OPTAP_FN(aclrtSynchronizeEventWithTimeout, (void *event, int32_t ms), (event, ms),
         rtEventSynchronizeWithTimeout(event, ms))
OPTAP_FN(aclrtEventElapsedTime, (float *ms, void *start, void *end), (ms, start, end),
         rtEventElapsedTime(ms, start, end))
OPTAP_FN(aclrtEventGetTimestamp, (void *event, uint64_t *us), (event, us), rtEventGetTimeStamp(us, event))

OPTAP_FN(aclrtBinaryLoadFromFile, (const char *path, aclrtBinaryLoadOptions *options, void **binary),
         (path, options, binary), rtsBinaryLoadFromFile(path, options, binary))
OPTAP_FN(aclrtBinaryLoadFromData, (const void *image, size_t bytes, const aclrtBinaryLoadOptions *options, void **out),
         (image, bytes, options, out), rtsBinaryLoadFromData(image, bytes, options, out))
OPTAP_FN(aclrtBinaryUnLoad, (void *binary), (binary), rtBinaryUnLoad(binary))
OPTAP_FN(aclrtBinaryGetFunction, (void *binary, const char *name, void **function), (binary, name, function),
         rtsFuncGetByName(binary, name, function))
OPTAP_FN(aclrtBinaryGetFunctionByEntry, (void *binary, uint64_t key, void **function), (binary, key, function),
         rtsFuncGetByEntry(binary, key, function))
OPTAP_FN(aclrtGetFunctionName, (void *function, uint32_t room, char *name), (function, room, name),
         rtsFuncGetName(function, room, name))
OPTAP_FN(aclrtGetFunctionAttribute, (void *function, aclrtFuncAttribute attribute, int64_t *value),
         (function, attribute, value), rtFunctionGetAttribute(function, attribute, value))
OPTAP_FN(aclrtKernelArgsInit, (void *function, void **args), (function, args), rtsKernelArgsInit(function, args))
OPTAP_FN(aclrtKernelArgsAppend, (void *args, void *value, size_t bytes, void **parameter),
         (args, value, bytes, parameter), rtsKernelArgsAppend(args, value, bytes, parameter))
OPTAP_FN(aclrtKernelArgsFinalize, (void *args), (args), rtsKernelArgsFinalize(args))
OPTAP_FN(aclrtLaunchKernel, (void *function, uint32_t blocks, const void *args, size_t bytes, void *stream),
         (function, blocks, args, bytes, stream),
         rtLaunchKernelByFuncHandleV3(function, blocks, &(rtArgsEx_t){.args = (void *)args, .argsSize = bytes}, stream,
                                      NULL))
OPTAP_FN(aclrtLaunchKernelV2,
         (void *function, uint32_t blocks, const void *args, size_t bytes, aclrtLaunchKernelCfg *config, void *stream),
         (function, blocks, args, bytes, config, stream),
         rtsLaunchKernelWithDevArgs(function, blocks, stream, config, args, bytes, NULL))
OPTAP_FN(aclrtLaunchKernelWithConfig,
         (void *function, uint32_t blocks, void *stream, aclrtLaunchKernelCfg *config, void *args, void *reserved),
         (function, blocks, stream, config, args, reserved),
         rtsLaunchKernelWithConfig(function, blocks, stream, config, args, reserved))
OPTAP_FN(aclrtLaunchKernelWithHostArgs,
         (void *function, uint32_t blocks, void *stream, aclrtLaunchKernelCfg *config, void *args, size_t bytes,
          aclrtPlaceHolderInfo *placeholders, size_t count),
         (function, blocks, stream, config, args, bytes, placeholders, count),
         rtsLaunchKernelWithHostArgs(function, blocks, stream, config, args, bytes, placeholders, count))
OPTAP_FN(aclrtLaunchKernelWithArgsArray,
         (void *function, uint32_t blocks, void *stream, aclrtLaunchKernelCfg *config, void **args),
         (function, blocks, stream, config, args), rtLaunchKernelWithArgsArray(function, blocks, stream, config, args))

/* ---- What CANN and the device say of themselves ---- */

OPTAP_FN(aclsysGetVersionStr, (char *package, char *version), (package, version), read_version_text(package, version))
OPTAP_FN(aclsysGetVersionNum, (char *package, int32_t *version), (package, version),
         read_version_number(package, version))
OPTAP_FN(aclGetCannAttributeList, (const aclCannAttr **list, size_t *count), (list, count),
         list_cann_attributes(list, count))
OPTAP_FN(aclGetCannAttribute, (aclCannAttr attribute, int32_t *value), (attribute, value),
         read_cann_attribute(attribute, value))
OPTAP_FN(aclrtCheckArchCompatibility, (const char *soc, int32_t *fits), (soc, fits), check_compatibility(soc, fits))

OPTAP_FN(aclrtGetErrorVerbose, (int32_t device, aclrtErrorInfo *info), (device, info),
         answer_zero(device, info, sizeof *info))
OPTAP_FN(aclrtQueryDeviceStatus, (int32_t device, aclrtDeviceStatus *status), (device, status),
         answer_zero(device, status, sizeof *status))
OPTAP_FN(aclrtGetDeviceCapability, (int32_t device, aclrtDevFeatureType feature, int32_t *value),
         (device, feature, value), answer_zero(device, value, sizeof *value))
OPTAP_FN(aclrtGetDeviceUtilizationRate, (int32_t device, aclrtUtilizationInfo *info), (device, info),
         read_utilization(device, info))
OPTAP_FN(aclrtGetDeviceResLimit, (int32_t device, aclrtDevResLimitType type, uint32_t *cores), (device, type, cores),
         read_core_limit(device, type, cores))
OPTAP_FN(aclrtSetDeviceResLimit, (int32_t device, aclrtDevResLimitType type, uint32_t cores), (device, type, cores),
         set_core_limit(device, type, cores))
OPTAP_FN(aclrtResetDeviceResLimit, (int32_t device), (device), reset_core_limits(device))
OPTAP_FN(aclrtGetResInCurrentThread, (aclrtDevResLimitType type, uint32_t *cores), (type, cores),
         read_core_limit(0, type, cores))

OPTAP_FN(aclrtCtxGetCurrentDefaultStream, (void **stream), (stream), read_default_stream(stream))
OPTAP_FN(aclrtDeviceGetStreamPriorityRange, (int32_t *least, int32_t *greatest), (least, greatest),
         read_priority_range(least, greatest))
OPTAP_FN(aclrtStreamGetPriority, (void *stream, uint32_t *priority), (stream, priority),
         read_stream_priority(stream, priority))
OPTAP_FN(aclrtStreamGetFlags, (void *stream, uint32_t *flags), (stream, flags), read_stream_flags(stream, flags))
/* No task fails once it is enqueued, so the mode has nothing to act on. */
OPTAP_FN(aclrtSetStreamFailureMode, (void *stream, uint64_t mode), (stream, mode),
         mode > ACL_STOP_ON_FAILURE ? ACL_ERROR_RT_PARAM_INVALID : rtGetStreamId(stream, &(int32_t){0}))
OPTAP_FN(aclrtStreamAbort, (void *stream), (stream), abort_stream(stream))
OPTAP_FN(aclrtStreamStop, (void *stream), (stream), abort_stream(stream))
OPTAP_FN(aclrtRegStreamStateCallback, (const char *name, aclrtStreamStateCallback callback, void *data),
         (name, callback, data), listen_to_streams(name, callback, data))

/* A notification is an event that waiting resets. */
OPTAP_FN(aclrtCreateNotify, (void **notify, uint64_t flags), (notify, flags), rtEventCreateWithFlag(notify, 0))
OPTAP_FN(aclrtDestroyNotify, (void *notify), (notify), rtEventDestroy(notify))
OPTAP_FN(aclrtRecordNotify, (void *notify, void *stream), (notify, stream), rtEventRecord(notify, stream))
OPTAP_FN(aclrtWaitAndResetNotify, (void *notify, void *stream, uint32_t timeout), (notify, stream, timeout),
         rtStreamWaitEvent(stream, notify) ?: rtEventReset(notify, stream))
OPTAP_FN(aclrtValueWrite, (void *address, uint64_t value, uint32_t flags, void *stream),
         (address, value, flags, stream), write_value(address, value, stream))
OPTAP_FN(aclrtValueWait, (void *address, uint64_t value, uint32_t comparison, void *stream),
         (address, value, comparison, stream), wait_for_value(address, value, comparison, stream))

OPTAP_FN(aclrtRandomNumAsync, (const aclrtRandomNumTaskInfo *task, void *stream, void *reserved),
         (task, stream, reserved), launch_described_draw(task, stream))

#undef OPTAP_FN
