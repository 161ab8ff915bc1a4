/* More of acl_functions.h: those that acl_base.h and acl_control.h declare. */

FUNCTION(aclsysGetVersionStr, (char *package, char *version), (package, version), read_version_text(package, version))
FUNCTION(aclsysGetVersionNum, (char *package, int32_t *version), (package, version),
         read_version_number(package, version))
FUNCTION(aclGetCannAttributeList, (const aclCannAttr **list, size_t *count), (list, count),
         list_cann_attributes(list, count))
FUNCTION(aclGetCannAttribute, (aclCannAttr attribute, int32_t *value), (attribute, value),
         read_cann_attribute(attribute, value))
FUNCTION(aclrtCheckArchCompatibility, (const char *soc, int32_t *fits), (soc, fits), check_compatibility(soc, fits))

FUNCTION(aclrtGetErrorVerbose, (int32_t device, aclrtErrorInfo *info), (device, info),
         answer_zero(device, info, sizeof *info))
FUNCTION(aclrtQueryDeviceStatus, (int32_t device, aclrtDeviceStatus *status), (device, status),
         answer_zero(device, status, sizeof *status))
FUNCTION(aclrtGetDeviceCapability, (int32_t device, aclrtDevFeatureType feature, int32_t *value),
         (device, feature, value), answer_zero(device, value, sizeof *value))
FUNCTION(aclrtGetDeviceUtilizationRate, (int32_t device, aclrtUtilizationInfo *info), (device, info),
         read_utilization(device, info))
FUNCTION(aclrtGetDeviceResLimit, (int32_t device, aclrtDevResLimitType type, uint32_t *cores), (device, type, cores),
         read_core_limit(device, type, cores))
FUNCTION(aclrtSetDeviceResLimit, (int32_t device, aclrtDevResLimitType type, uint32_t cores), (device, type, cores),
         set_core_limit(device, type, cores))
FUNCTION(aclrtResetDeviceResLimit, (int32_t device), (device), reset_core_limits(device))
FUNCTION(aclrtGetResInCurrentThread, (aclrtDevResLimitType type, uint32_t *cores), (type, cores),
         read_core_limit(0, type, cores))

FUNCTION(aclrtCtxGetCurrentDefaultStream, (void **stream), (stream), read_default_stream(stream))
FUNCTION(aclrtDeviceGetStreamPriorityRange, (int32_t *least, int32_t *greatest), (least, greatest),
         read_priority_range(least, greatest))
FUNCTION(aclrtStreamGetPriority, (void *stream, uint32_t *priority), (stream, priority),
         read_stream_priority(stream, priority))
FUNCTION(aclrtStreamGetFlags, (void *stream, uint32_t *flags), (stream, flags), read_stream_flags(stream, flags))
/* No task fails once it is enqueued, so the mode has nothing to act on. */
FUNCTION(aclrtSetStreamFailureMode, (void *stream, uint64_t mode), (stream, mode),
         mode > ACL_STOP_ON_FAILURE ? ACL_ERROR_RT_PARAM_INVALID : rtGetStreamId(stream, &(int32_t){0}))
FUNCTION(aclrtStreamAbort, (void *stream), (stream), abort_stream(stream))
FUNCTION(aclrtStreamStop, (void *stream), (stream), abort_stream(stream))
FUNCTION(aclrtRegStreamStateCallback, (const char *name, aclrtStreamStateCallback callback, void *data),
         (name, callback, data), listen_to_streams(name, callback, data))

/* A notification is an event that waiting resets. */
FUNCTION(aclrtCreateNotify, (void **notify, uint64_t flags), (notify, flags), rtEventCreateWithFlag(notify, 0))
FUNCTION(aclrtDestroyNotify, (void *notify), (notify), rtEventDestroy(notify))
FUNCTION(aclrtRecordNotify, (void *notify, void *stream), (notify, stream), rtEventRecord(notify, stream))
FUNCTION(aclrtWaitAndResetNotify, (void *notify, void *stream, uint32_t timeout), (notify, stream, timeout),
         rtStreamWaitEvent(stream, notify) ?: rtEventReset(notify, stream))
FUNCTION(aclrtValueWrite, (void *address, uint64_t value, uint32_t flags, void *stream),
         (address, value, flags, stream), write_value(address, value, stream))
FUNCTION(aclrtValueWait, (void *address, uint64_t value, uint32_t comparison, void *stream),
         (address, value, comparison, stream), wait_for_value(address, value, comparison, stream))

FUNCTION(aclrtRandomNumAsync, (const aclrtRandomNumTaskInfo *task, void *stream, void *reserved),
         (task, stream, reserved), launch_described_draw(task, stream))
