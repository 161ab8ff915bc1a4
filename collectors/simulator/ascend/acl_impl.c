/* The middle layer: each aclrt*Impl function, in terms of the rt* ones. */
#include "control.h"
#include "optap.h"

static aclError initialize(bool wanted) {
    static bool initialized;
    bool was = __atomic_exchange_n(&initialized, wanted, __ATOMIC_RELAXED);
    return was && wanted ? ACL_ERROR_REPEAT_INITIALIZE : ACL_SUCCESS;
}

/* The release that programs should take the simulation for, and a driver of its time. */
static aclError tell_version(aclCANNPackageName package, aclCANNPackageVersion *version) {
    static const aclCANNPackageVersion cann = {"8.3.RC1", "8", "3", "RC1", "", ""};
    static const aclCANNPackageVersion driver = {"25.3.RC1", "25", "3", "RC1", "", ""};
    if (!version || (unsigned)package > ACL_PKG_NAME_DRIVER) return ACL_ERROR_INVALID_PARAM;
    *version = package == ACL_PKG_NAME_DRIVER ? driver : cann;
    return ACL_SUCCESS;
}

static aclError use_option(aclSysParamOpt option, int64_t *value, bool set) {
    static int64_t values[ACL_OPT_STRONG_CONSISTENCY + 1];
    if (!value || (unsigned)option > ACL_OPT_STRONG_CONSISTENCY) return ACL_ERROR_INVALID_PARAM;
    LOCKED;
    if (set) values[option] = *value;
    else *value = values[option];
    return ACL_SUCCESS;
}

/* AscendCL rounds sizes up to 32 bytes and most forms pad them, which kernels rely on to overrun a tail. */
static aclError allocate(void **memory, size_t bytes, size_t padding) {
    if (!memory || !bytes || bytes > SIZE_MAX - 64) return ACL_ERROR_INVALID_PARAM;
    return allocate_on_device(memory, bytes, (bytes + 31) / 32 * 32 + padding);
}

static rtMemcpyKind_t rt_kind(aclrtMemcpyKind kind) {
    switch (kind) {
    case ACL_MEMCPY_DEFAULT: return RT_MEMCPY_DEFAULT;
    case ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE: return RT_MEMCPY_HOST_TO_DEVICE_EX;
    case ACL_MEMCPY_INNER_DEVICE_TO_DEVICE:
    case ACL_MEMCPY_INTER_DEVICE_TO_DEVICE: return RT_MEMCPY_DEVICE_TO_DEVICE;
    default: return (unsigned)kind < ACL_MEMCPY_DEFAULT ? (rtMemcpyKind_t)kind : RT_MEMCPY_RESERVED;
    }
}

static aclError query_stream(aclrtStream stream, aclrtStreamStatus *status) {
    if (!status) return ACL_ERROR_INVALID_PARAM;
    rtError_t error = rtStreamQuery(stream);
    *status = error ? ACL_STREAM_STATUS_NOT_READY : ACL_STREAM_STATUS_COMPLETE;
    return error == ACL_ERROR_RT_STREAM_NOT_COMPLETE ? ACL_SUCCESS : error;
}

OPTAP_EXPORT const char *aclrtGetSocNameImpl(void) { return *model()->name ? model()->name : NULL; }

static __thread aclError last_error;

static aclError remember(aclError error) { return error ? last_error = error : ACL_SUCCESS; }

OPTAP_EXPORT aclError aclrtPeekAtLastErrorImpl(aclrtLastErrLevel level) {
    return level == ACL_RT_THREAD_LEVEL ? last_error : ACL_ERROR_INVALID_PARAM;
}

OPTAP_EXPORT aclError aclrtGetLastErrorImpl(aclrtLastErrLevel level) {
    aclError error = aclrtPeekAtLastErrorImpl(level);
    if (level == ACL_RT_THREAD_LEVEL) last_error = ACL_SUCCESS;
    return error;
}

/* Policies and settings that the model has no use for go unread. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define OPTAP_FN(name, parameters, arguments, result) \
    OPTAP_EXPORT aclError name##Impl parameters { return remember(result); }
#include "include/acl/acl_functions.h"
