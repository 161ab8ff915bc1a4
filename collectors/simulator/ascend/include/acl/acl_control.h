/* The state and settings of the device and its streams, further ways to wait, and DSA tasks. Part of acl.h. */

/* ---- Errors ---- */

typedef enum { ACL_RT_THREAD_LEVEL } aclrtLastErrLevel;
typedef enum { ACL_RT_NO_ERROR } aclrtErrorType;

typedef struct {
    uint8_t tryRepair, hasDetail, reserved[2];
    aclrtErrorType errorType;
    uint64_t detail[321];
} aclrtErrorInfo;

aclError aclrtPeekAtLastError(aclrtLastErrLevel level);
aclError aclrtGetLastError(aclrtLastErrLevel level);

/* ---- The device ---- */

typedef enum { ACL_RT_DEVICE_STATUS_NORMAL, ACL_RT_DEVICE_STATUS_ABNORMAL } aclrtDeviceStatus;
typedef enum { ACL_RT_DEV_RES_CUBE_CORE, ACL_RT_DEV_RES_VECTOR_CORE } aclrtDevResLimitType;

typedef enum {
    ACL_FEATURE_TSCPU_TASK_UPDATE_SUPPORT_AIC_AIV = 1,
    ACL_FEATURE_SYSTEM_MEMQ_EVENT_CROSS_DEV = 21,
} aclrtDevFeatureType;

/* In percent, or -1 if unknown. */
typedef struct {
    int32_t cubeUtilization, vectorUtilization, aicpuUtilization, memoryUtilization;
    struct aclrtUtilizationExtendInfo *utilizationExtend;
} aclrtUtilizationInfo;

/* ---- Streams ---- */

#define ACL_STREAM_FAST_LAUNCH 0x1u
#define ACL_STREAM_FAST_SYNC 0x2u
#define ACL_STREAM_DEVICE_USE_ONLY 0x20u
#define ACL_CONTINUE_ON_FAILURE 0x0u
#define ACL_STOP_ON_FAILURE 0x1u

typedef enum { ACL_RT_STREAM_STATE_CREATE_POST = 1, ACL_RT_STREAM_STATE_DESTROY_PRE } aclrtStreamState;
typedef void (*aclrtStreamStateCallback)(aclrtStream stream, aclrtStreamState state, void *data);

/* For functions that not every CANN has, and that programs therefore look up by name. They are absent here. */
typedef struct aclrtStreamConfigHandle aclrtStreamConfigHandle;
typedef enum { ACL_RT_STREAM_FLAG = 2, ACL_RT_STREAM_PRIORITY } aclrtStreamConfigAttr;

/* ---- Waiting for a notification, or for a value in device memory ---- */

#define ACL_STREAM_WAIT_VALUE_GEQ 0x0u
#define ACL_STREAM_WAIT_VALUE_EQ 0x1u
#define ACL_STREAM_WAIT_VALUE_AND 0x2u
#define ACL_STREAM_WAIT_VALUE_NOR 0x3u

typedef void *aclrtNotify;

/* ---- Random numbers ---- */

typedef enum {
    ACL_RT_RANDOM_NUM_FUNC_TYPE_DROPOUT_BITMASK,
    ACL_RT_RANDOM_NUM_FUNC_TYPE_UNIFORM_DIS,
    ACL_RT_RANDOM_NUM_FUNC_TYPE_NORMAL_DIS,
    ACL_RT_RANDOM_NUM_FUNC_TYPE_TRUNCATED_NORMAL_DIS,
} aclrtRandomNumFuncType;

typedef struct {
    uint8_t isAddr, valueOrAddr[8], size, rsv[6];
} aclrtRandomParaInfo;

typedef struct {
    aclrtRandomParaInfo dropoutRation;
} aclrtDropoutBitmaskInfo;

typedef struct {
    aclrtRandomParaInfo min, max;
} aclrtUniformDisInfo;

typedef struct {
    aclrtRandomParaInfo mean, stddev;
} aclrtNormalDisInfo;

typedef struct {
    aclrtRandomNumFuncType funcType;
    union {
        aclrtDropoutBitmaskInfo dropoutBitmaskInfo;
        aclrtUniformDisInfo uniformDisInfo;
        aclrtNormalDisInfo normalDisInfo;
    } paramInfo;
} aclrtRandomNumFuncParaInfo;

typedef struct {
    aclDataType dataType;
    aclrtRandomNumFuncParaInfo randomNumFuncParaInfo;
    void *randomParaAddr, *randomResultAddr, *randomCounterAddr;
    aclrtRandomParaInfo randomSeed, randomNum;
    uint8_t rsv[8];
} aclrtRandomNumTaskInfo;
