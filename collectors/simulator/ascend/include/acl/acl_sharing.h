/* Memory that is mapped, or shared between devices or processes. None of it is simulated: programs that name these
 * functions link, and a call fails with ACL_ERROR_RT_FEATURE_NOT_SUPPORT. Part of acl.h. */

#define ACL_RT_IPC_MEM_EXPORT_FLAG_DEFAULT 0x0ul
#define ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION 0x1ul

typedef void *aclrtDrvMemHandle;
typedef enum { ACL_MEM_LOCATION_TYPE_HOST, ACL_MEM_LOCATION_TYPE_DEVICE } aclrtMemLocationType;
typedef enum { ACL_MEM_ALLOCATION_TYPE_PINNED } aclrtMemAllocationType;
typedef enum { ACL_MEM_HANDLE_TYPE_NONE } aclrtMemHandleType;
typedef enum { ACL_MEM_SHARE_HANDLE_TYPE_DEFAULT = 1, ACL_MEM_SHARE_HANDLE_TYPE_FABRIC } aclrtMemSharedHandleType;
typedef enum { ACL_RT_MEM_ACCESS_FLAGS_READ = 1, ACL_RT_MEM_ACCESS_FLAGS_READWRITE = 3 } aclrtMemAccessFlags;

typedef enum {
    ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM,
    ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED,
} aclrtMemGranularityOptions;

typedef struct {
    uint32_t id;
    aclrtMemLocationType type;
} aclrtMemLocation;

typedef struct {
    aclrtMemHandleType handleType;
    aclrtMemAllocationType allocationType;
    aclrtMemAttr memAttr;
    aclrtMemLocation location;
    uint64_t reserve;
} aclrtPhysicalMemProp;

typedef struct {
    aclrtMemAccessFlags flags;
    aclrtMemLocation location;
    uint8_t rsv[12];
} aclrtMemAccessDesc;

typedef struct {
    uint8_t data[128];
} aclrtMemFabricHandle;

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *properties, aclrtMemGranularityOptions option,
                                          size_t *bytes);
aclError aclrtMallocPhysical(aclrtDrvMemHandle *memory, size_t bytes, const aclrtPhysicalMemProp *properties,
                             uint64_t flags);
aclError aclrtFreePhysical(aclrtDrvMemHandle memory);
aclError aclrtReserveMemAddress(void **address, size_t bytes, size_t alignment, void *wanted, uint64_t flags);
aclError aclrtReleaseMemAddress(void *address);
aclError aclrtMapMem(void *address, size_t bytes, size_t offset, aclrtDrvMemHandle memory, uint64_t flags);
aclError aclrtUnmapMem(void *address);
aclError aclrtMemSetAccess(void *address, size_t bytes, aclrtMemAccessDesc *access, size_t count);

aclError aclrtDeviceGetBareTgid(int32_t *pid);
aclError aclrtMemExportToShareableHandle(aclrtDrvMemHandle memory, aclrtMemHandleType type, uint64_t flags,
                                         uint64_t *shared);
aclError aclrtMemExportToShareableHandleV2(aclrtDrvMemHandle memory, uint64_t flags, aclrtMemSharedHandleType type,
                                           void *shared);
aclError aclrtMemImportFromShareableHandle(uint64_t shared, int32_t device, aclrtDrvMemHandle *memory);
aclError aclrtMemImportFromShareableHandleV2(void *shared, aclrtMemSharedHandleType type, uint64_t flags,
                                             aclrtDrvMemHandle *memory);
aclError aclrtMemSetPidToShareableHandle(uint64_t shared, int32_t *pids, size_t count);
aclError aclrtIpcMemGetExportKey(void *address, size_t bytes, char *key, size_t room, uint64_t flags);
aclError aclrtIpcMemSetImportPid(const char *key, int32_t *pids, size_t count);
aclError aclrtIpcMemImportByKey(void **address, const char *key, uint64_t flags);
aclError aclrtIpcMemClose(const char *key);

aclError aclrtDeviceCanAccessPeer(int32_t *can, int32_t device, int32_t peer);
aclError aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags);
aclError aclrtDeviceDisablePeerAccess(int32_t peer);
