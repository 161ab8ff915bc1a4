/* The part of AscendCL that optap's simulated runtime provides, for building without CANN.
 * Names, values and layouts are those of CANN, so a program may be built with either header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../optap_api.h"
#include "error_codes/rt_error_codes.h"

OPTAP_BEGIN_API

typedef int aclError;
typedef void *aclrtContext, *aclrtStream, *aclrtEvent, *aclrtBinHandle, *aclrtFuncHandle, *aclrtArgsHandle,
    *aclrtParamHandle, *aclmdlRI;

/* The simulated runtime accepts these and reads none of them. */
typedef struct aclrtMallocConfig aclrtMallocConfig;
typedef struct aclrtLaunchKernelCfg aclrtLaunchKernelCfg;
typedef struct aclrtPlaceHolderInfo aclrtPlaceHolderInfo;

#define ACL_SUCCESS 0
#define ACL_ERROR_NONE 0
#define ACL_ERROR_INVALID_PARAM 100000
#define ACL_ERROR_REPEAT_INITIALIZE 100002

/* ---- Devices and contexts ---- */

typedef enum { ACL_DEVICE, ACL_HOST } aclrtRunMode;

typedef enum {
    ACL_DEV_ATTR_AICORE_CORE_NUM = 101,
    ACL_DEV_ATTR_CUBE_CORE_NUM = 102,
    ACL_DEV_ATTR_VECTOR_CORE_NUM = 201,
    ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE = 301,
} aclrtDevAttr;

typedef enum { ACL_RT_OVERFLOW_MODE_SATURATION, ACL_RT_OVERFLOW_MODE_INFNAN } aclrtFloatOverflowMode;
typedef enum { ACL_OPT_DETERMINISTIC, ACL_OPT_ENABLE_DEBUG_KERNEL, ACL_OPT_STRONG_CONSISTENCY } aclSysParamOpt;

typedef enum { ACL_PKG_NAME_CANN, ACL_PKG_NAME_DRIVER = 7 } aclCANNPackageName;

typedef struct {
    char version[128], majorVersion[64], minorVersion[64], releaseVersion[64], patchVersion[64], reserved[128];
} aclCANNPackageVersion;

const char *aclGetRecentErrMsg(void);
const char *aclrtGetSocName(void);

/* ---- Memory and copies ---- */

typedef enum {
    ACL_MEM_MALLOC_HUGE_FIRST,
    ACL_MEM_MALLOC_HUGE_ONLY,
    ACL_MEM_MALLOC_NORMAL_ONLY,
    ACL_MEM_MALLOC_HUGE_FIRST_P2P,
} aclrtMemMallocPolicy;

typedef enum { ACL_DDR_MEM, ACL_HBM_MEM, ACL_HBM_MEM_HUGE = 4, ACL_HBM_MEM_NORMAL } aclrtMemAttr;

typedef enum {
    ACL_MEMCPY_HOST_TO_HOST,
    ACL_MEMCPY_HOST_TO_DEVICE,
    ACL_MEMCPY_DEVICE_TO_HOST,
    ACL_MEMCPY_DEVICE_TO_DEVICE,
    ACL_MEMCPY_DEFAULT,
    ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE,
    ACL_MEMCPY_INNER_DEVICE_TO_DEVICE,
    ACL_MEMCPY_INTER_DEVICE_TO_DEVICE,
} aclrtMemcpyKind;

/* ---- Streams and events ---- */

#define ACL_EVENT_SYNC 0x1u
#define ACL_EVENT_CAPTURE_STREAM_PROGRESS 0x2u
#define ACL_EVENT_TIME_LINE 0x8u

typedef enum { ACL_STREAM_STATUS_COMPLETE, ACL_STREAM_STATUS_NOT_READY } aclrtStreamStatus;
typedef enum { ACL_EVENT_RECORDED_STATUS_NOT_READY, ACL_EVENT_RECORDED_STATUS_COMPLETE } aclrtEventRecordedStatus;

typedef enum {
    ACL_MODEL_RI_CAPTURE_STATUS_NONE,
    ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE,
    ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED,
} aclmdlRICaptureStatus;

/* ---- Binaries and launches ---- */

#define ACL_RT_BINARY_MAGIC_ELF_AICORE 0x43554245u
#define ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE 0x41415246u
#define ACL_RT_BINARY_MAGIC_ELF_CUBE_CORE 0x41494343u

typedef enum { ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD = 1, ACL_RT_BINARY_LOAD_OPT_MAGIC } aclrtBinaryLoadOptionType;
typedef enum { ACL_FUNC_ATTR_KERNEL_TYPE = 1 } aclrtFuncAttribute;

typedef struct {
    aclrtBinaryLoadOptionType type;
    union {
        uint32_t isLazyLoad, magic, rsv[4];
    } value;
} aclrtBinaryLoadOption;

typedef struct {
    aclrtBinaryLoadOption *options;
    size_t numOpt;
} aclrtBinaryLoadOptions;

#include "acl_base.h"
#include "acl_control.h"
#include "acl_sharing.h"

#define OPTAP_FN(name, parameters, arguments, result) aclError name parameters;
#include "acl_functions.h"

OPTAP_END_API
