/* The parts of CANN that torch_npu links and that are not simulated. A call that would do something fails, by name. */
#include "absent.h"

#include "include/acl/acl.h"

#define IGNORED(name) \
    OPTAP_EXPORT uint64_t name(void) { return 0; }
#define PLACEHOLDER(name) \
    OPTAP_EXPORT const void *name(void) { return ""; }

/* Callbacks, dumps and the addresses of device code. */
ABSENT(aclrtProcessReport) ABSENT(aclrtGetFunctionAddr) ABSENT(rtGetC2cCtrlAddr) ABSENT(aclGetDeviceCapability)
ABSENT(aclmdlInitDump) ABSENT(aclmdlSetDump) ABSENT(aclmdlFinalizeDump)

/* Collectives, as older releases link them. */
ABSENT(HcclGetRootInfo) ABSENT(HcclCommInitRootInfo) ABSENT(HcclCommInitAll) ABSENT(HcclCommDestroy) ABSENT(HcclSend)
ABSENT(HcclRecv) ABSENT(HcclAllGather) ABSENT(HcclAllReduce) ABSENT(HcclBroadcast) ABSENT(HcclReduceScatter)

/* CANN's log and its profiler. */
IGNORED(aclAppLog) IGNORED(MsprofRegisterCallback) IGNORED(MsprofGetHashId) IGNORED(MsprofSysCycleTime)
IGNORED(MsprofReportApi) IGNORED(MsprofReportAdditionalInfo) IGNORED(MsprofReportCompactInfo)
IGNORED(aclprofMarkEx)

/* torch_npu falls back on the operator compiler where it finds no aclnn operator. It may describe one in full, so that
 * the error comes from the call that has the operator's name. */
OPTAP_EXPORT aclError aclopCompileAndExecute(const char *name) {
    return optapSimFail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "it has no operator %s, but --no-compute needs none", name);
}

OPTAP_EXPORT aclError aclopCompileAndExecuteV2(const char *name) __attribute__((alias("aclopCompileAndExecute")));

PLACEHOLDER(aclCreateTensorDesc) PLACEHOLDER(aclopCreateAttr)
IGNORED(aclDestroyTensorDesc) IGNORED(aclopDestroyAttr)
IGNORED(aclSetTensorDescName) IGNORED(aclSetTensorFormat) IGNORED(aclSetTensorPlaceMent) IGNORED(aclSetTensorShape)
IGNORED(aclGetTensorDescNumDims) IGNORED(aclGetTensorDescDimV2) IGNORED(aclGetTensorDescFormat)
IGNORED(aclGetTensorDescType) IGNORED(aclopSetAttrBool) IGNORED(aclopSetAttrDataType) IGNORED(aclopSetAttrFloat)
IGNORED(aclopSetAttrInt) IGNORED(aclopSetAttrString) IGNORED(aclopSetAttrListBool) IGNORED(aclopSetAttrListFloat)
IGNORED(aclopSetAttrListInt) IGNORED(aclopSetAttrListListInt) IGNORED(aclSetCompileopt)
