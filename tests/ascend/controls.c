/* What CANN's basic samples ask of the runtime besides memory, streams and events. Prints each part that held. */
#include <acl/acl.h>
#include <aclnnop/aclnn_add.h>
#include <assert.h>
#include <math.h>
#include <optap_dsa.h>
#include <optap_simulator.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define OK(call) assert((call) == 0)
#define NUMBERS 4096

static void *on_device(const void *bytes, size_t length) {
    void *memory;
    OK(aclrtMalloc(&memory, length, ACL_MEM_MALLOC_HUGE_FIRST));
    if (bytes) OK(aclrtMemcpy(memory, length, bytes, length, ACL_MEMCPY_HOST_TO_DEVICE));
    return memory;
}

static bool is_busy(aclrtStream stream) {
    aclrtStreamStatus status;
    OK(aclrtStreamQuery(stream, &status));
    return status == ACL_STREAM_STATUS_NOT_READY;
}

static void *has_no_error(void *unused) { return aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL) ? "it has" : unused; }

static void errors(void) {
    assert(aclrtSetStreamFailureMode(NULL, 2) == ACL_ERROR_RT_PARAM_INVALID);
    OK(aclrtSetStreamFailureMode(NULL, ACL_STOP_ON_FAILURE));
    pthread_t other;
    void *others;
    OK(pthread_create(&other, NULL, has_no_error, NULL) || pthread_join(other, &others) || others);
    assert(aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL) == ACL_ERROR_RT_PARAM_INVALID);
    assert(aclrtGetLastError(ACL_RT_THREAD_LEVEL) == ACL_ERROR_RT_PARAM_INVALID);
    OK(aclrtGetLastError(ACL_RT_THREAD_LEVEL));
    aclrtErrorInfo info = {.tryRepair = 1};
    OK(aclrtGetErrorVerbose(0, &info) || info.tryRepair);
    assert(aclrtIpcMemClose("key") == ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
    assert(strstr(aclGetRecentErrMsg(), "aclrtIpcMemClose"));
}

static void facts(void) {
    char text[ACL_PKG_VERSION_MAX_SIZE];
    int32_t value, major, minor, patch;
    OK(aclsysGetVersionStr("runtime", text) || aclsysGetVersionNum("runtime", &value));
    assert(sscanf(text, "%d.%d.%d", &major, &minor, &patch) == 3);
    assert(value == major * 10000000 + minor * 100000 + patch * 1000);
    assert(aclsysGetVersionStr("hccl", text) == ACL_ERROR_INVALID_PARAM);
    const aclCannAttr *attributes;
    size_t count;
    OK(aclGetCannAttributeList(&attributes, &count));
    while (count--) OK(aclGetCannAttribute(attributes[count], &value));
    OK(aclrtCheckArchCompatibility(aclrtGetSocName(), &value) || !value);
    OK(aclrtCheckArchCompatibility("Ascend310P3", &value) || value);
    assert(aclFloatToFloat16(1.625f) == 0x3e80 && aclFloat16ToFloat(0xc000) == -2);
    assert(aclDataTypeSize(ACL_BF16) == 2 && aclDataTypeSize(ACL_DT_UNDEFINED) == 0);
    aclDataBuffer *buffer = aclCreateDataBuffer(text, sizeof text);
    OK(aclGetDataBufferAddr(buffer) != text || aclDestroyDataBuffer(buffer));
}

static void device(void) {
    aclrtDeviceStatus status = ACL_RT_DEVICE_STATUS_ABNORMAL;
    OK(aclrtQueryDeviceStatus(0, &status) || status);
    assert(aclrtQueryDeviceStatus(-1, &status) == ACL_ERROR_RT_INVALID_DEVICEID);
    size_t unused, total;
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &unused, &total));
    void *quarter = on_device(NULL, total / 4);
    aclrtUtilizationInfo used = {0};
    OK(aclrtGetDeviceUtilizationRate(0, &used) || aclrtFree(quarter));
    assert(used.memoryUtilization == 25 && used.cubeUtilization == -1);
    int64_t all;
    uint32_t cores;
    OK(aclrtGetDeviceInfo(0, ACL_DEV_ATTR_VECTOR_CORE_NUM, &all));
    assert(aclrtSetDeviceResLimit(0, ACL_RT_DEV_RES_VECTOR_CORE, all + 1) == ACL_ERROR_RT_PARAM_INVALID);
    OK(aclrtSetDeviceResLimit(0, ACL_RT_DEV_RES_VECTOR_CORE, 3));
    OK(aclrtGetResInCurrentThread(ACL_RT_DEV_RES_VECTOR_CORE, &cores) || cores != 3);
    OK(aclrtResetDeviceResLimit(0) || aclrtGetDeviceResLimit(0, ACL_RT_DEV_RES_VECTOR_CORE, &cores) || cores != all);
}

static void note_state(aclrtStream stream, aclrtStreamState state, void *log) {
    uint32_t flags;
    OK(aclrtStreamGetFlags(stream, &flags));
    sprintf(strchr(log, 0), "%d:%u ", state, flags);
}

static void streams(void) {
    char log[64] = "";
    aclrtStream stream;
    uint32_t priority;
    int32_t id, default_id;
    OK(aclrtRegStreamStateCallback("test", note_state, log));
    OK(aclrtCreateStreamWithConfig(&stream, 5, ACL_STREAM_FAST_SYNC));
    OK(aclrtStreamGetPriority(stream, &priority) || priority != 5 || aclrtDestroyStream(stream));
    OK(aclrtRegStreamStateCallback("test", NULL, NULL) || aclrtCreateStream(&stream));
    assert(strcmp(log, "1:2 2:2 ") == 0);
    OK(aclrtCtxGetCurrentDefaultStream(&stream) || aclrtStreamGetId(stream, &id));
    OK(aclrtStreamGetId(NULL, &default_id));
    assert(stream && id == default_id);
}

static optapSimCost for_hours(const void *arguments, uint32_t blocks) {
    (void)arguments, (void)blocks;
    return (optapSimCost){.bytes = 1e17};
}

static void notifications(void) {
    aclrtStream first, second;
    aclrtNotify notify;
    aclrtBinHandle binary;
    aclrtFuncHandle function;
    OK(aclrtCreateStream(&first) || aclrtCreateStream(&second) || aclrtCreateNotify(&notify, 0));
    optapSimDefineKernel("endless", for_hours);
    OK(aclrtBinaryLoadFromData("image", 5, NULL, &binary) || aclrtBinaryGetFunction(binary, "endless", &function));
    OK(aclrtLaunchKernel(function, 1, on_device(NULL, 8), 8, first));
    OK(aclrtRecordNotify(notify, first) || aclrtWaitAndResetNotify(notify, second, 0));
    assert(is_busy(second));
    OK(aclrtStreamAbort(first) || aclrtStreamStop(second) || aclrtWaitAndResetNotify(notify, second, 0));
    OK(aclrtSynchronizeDevice() || aclrtDestroyNotify(notify));
}

static void values(void) {
    static const struct {
        uint32_t comparison;
        uint64_t value, unmet, met;
    } cases[] = {{ACL_STREAM_WAIT_VALUE_GEQ, 5, 4, 6}, {ACL_STREAM_WAIT_VALUE_EQ, 5, 6, 5},
                 {ACL_STREAM_WAIT_VALUE_AND, 6, 9, 2}, {ACL_STREAM_WAIT_VALUE_NOR, ~1ull, 1, 0}};
    aclrtStream waiting;
    void *flag = on_device(NULL, 8);
    OK(aclrtCreateStream(&waiting));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        OK(aclrtValueWrite(flag, cases[i].unmet, 0, NULL));
        OK(aclrtValueWait(flag, cases[i].value, cases[i].comparison, waiting));
        assert(is_busy(waiting) && aclrtSynchronizeDeviceWithTimeout(1) == ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
        OK(aclrtValueWrite(flag, cases[i].met, 0, NULL) || aclrtValueWrite(flag, cases[i].unmet, 0, NULL));
        OK(aclrtSynchronizeStream(waiting));
    }
    assert(aclrtValueWait(&waiting, 0, 0, waiting) == ACL_ERROR_RT_PARAM_INVALID);
    OK(aclrtValueWait(flag, 7, ACL_STREAM_WAIT_VALUE_EQ, waiting) || aclrtDestroyStreamForce(waiting));
    OK(aclrtSynchronizeDevice());
}

static aclrtRandomParaInfo operand(bool is_address, const void *value, uint8_t bytes) {
    aclrtRandomParaInfo made = {.isAddr = is_address, .size = bytes};
    memcpy(made.valueOrAddr, value, bytes);
    return made;
}

static void random_numbers(void) {
    float *numbers = on_device(NULL, NUMBERS * sizeof *numbers), total = 0;
    void *deviation = on_device(&(float){0.5f}, 4), *counter = on_device((uint64_t[2]){0}, 16);
    aclrtRandomNumTaskInfo task = {
        .dataType = ACL_FLOAT,
        .randomNumFuncParaInfo.funcType = ACL_RT_RANDOM_NUM_FUNC_TYPE_NORMAL_DIS,
        .randomNumFuncParaInfo.paramInfo.normalDisInfo = {operand(false, &(float){3}, 4), operand(true, &deviation, 8)},
        .randomResultAddr = numbers,
        .randomCounterAddr = counter,
        .randomSeed = operand(false, &(uint8_t){9}, 1),
        .randomNum = operand(false, &(uint64_t){NUMBERS}, 8),
    };
    OK(aclrtRandomNumAsync(&task, NULL, NULL));
    for (int i = 0; i < NUMBERS; i++) total += (numbers[i] - 3) * (numbers[i] - 3);
    assert(fabsf(total / NUMBERS - 0.25f) < 0.02f);
    task.dataType = ACL_INT32;
    assert(aclrtRandomNumAsync(&task, NULL, NULL) == ACL_ERROR_RT_PARAM_INVALID);

    void *inputs[] = {NULL, NULL, NULL}, *workspaces[] = {counter, on_device(&(float[2]){0.5f}, 8)};
    optapDsaDefinition mask = {OPTAP_DSA_BITMASK, OPTAP_DSA_FLOAT32, {inputs, 3}, {(void **)&numbers, 1},
                               {workspaces, 2}, {&(int){64}, 4}, {&(int){1}, 4}, .input1 = {&(float){0.5f}, 4}};
    optapDsaTask built;
    uintptr_t arguments[] = {(uintptr_t)&built.entry, sizeof built.entry, 0};
    OK(optapDsaBuild(&mask, &built) || rtGeneralCtrl(arguments, 3, RT_GNL_CTRL_TYPE_STARS_TSK));
    mask.algorithm = (optapDsaField)OPTAP_DSA_FIELD(1);
    OK(optapDsaBuild(&mask, &built));
    assert(rtGeneralCtrl(arguments, 3, RT_GNL_CTRL_TYPE_STARS_TSK) == ACL_ERROR_RT_PARAM_INVALID);
}

static void operators(void) {
    float *data = on_device((float[]){1, 2}, 8);
    int64_t length = 2, stride = 1;
    aclTensor *tensor = aclCreateTensor(&length, 1, ACL_FLOAT, &stride, 0, ACL_FORMAT_ND, &length, 1, data);
    aclScalar *scale = aclCreateScalar(&(float){10}, ACL_FLOAT);
    aclOpExecutor *executor;
    OK(aclnnAddGetWorkspaceSize(tensor, tensor, scale, tensor, &(uint64_t){0}, &executor));
    OK(aclnnAdd(NULL, 0, executor, NULL) || aclDestroyTensor(tensor) || aclDestroyScalar(scale));
    assert(data[0] == 11 && data[1] == 22);
}

int main(void) {
    OK(aclInit(NULL) || aclrtSetDevice(0));
#define RUN(part) part(), puts(#part)
    RUN(errors), RUN(facts), RUN(device), RUN(streams), RUN(values), RUN(random_numbers), RUN(operators);
    RUN(notifications);
}
