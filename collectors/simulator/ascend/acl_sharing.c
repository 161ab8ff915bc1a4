/* The functions of acl_sharing.h, which are part of the top layer. */
#include "absent.h"

ABSENT(aclrtMemGetAllocationGranularity) ABSENT(aclrtMallocPhysical) ABSENT(aclrtFreePhysical)
ABSENT(aclrtReserveMemAddress) ABSENT(aclrtReleaseMemAddress) ABSENT(aclrtMapMem) ABSENT(aclrtUnmapMem)
ABSENT(aclrtMemSetAccess) ABSENT(aclrtDeviceGetBareTgid) ABSENT(aclrtMemSetPidToShareableHandle)
ABSENT(aclrtMemExportToShareableHandle) ABSENT(aclrtMemExportToShareableHandleV2)
ABSENT(aclrtMemImportFromShareableHandle) ABSENT(aclrtMemImportFromShareableHandleV2)
ABSENT(aclrtIpcMemGetExportKey) ABSENT(aclrtIpcMemSetImportPid) ABSENT(aclrtIpcMemImportByKey) ABSENT(aclrtIpcMemClose)
ABSENT(aclrtDeviceCanAccessPeer) ABSENT(aclrtDeviceEnablePeerAccess) ABSENT(aclrtDeviceDisablePeerAccess)
