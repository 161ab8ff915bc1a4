/* Stands in for the driver and the runtime, built on NVIDIA's real headers. It acts as they do: nested driver calls,
 * graph nodes made during capture, clones of those in the executable graph, and no waiting for a context that captures. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

const struct tool *tool;

static struct CUctx_st contexts[] = {{1, 1}, {2, 0}, {3, 1}};
static __thread CUcontext context = contexts;
static struct CUgraphNode_st captured[1000], executable[1000];
static int node_count;
static bool started, capturing, capture_is_invalid;
static uint32_t last_correlation, last_graph;

/* ---- What a test steers it by ---- */

/* Runs once, in the middle of the next call. */
void (*during_call)(void);

/* How many activity kinds and callbacks for calls are on. */
int cupti_features_enabled(void) { return tool ? tool->features_enabled() : 0; }

void use_context(int id) { context = &contexts[id - 1]; }

void create_context(int id) {
    use_context(id);
    if (tool) tool->notify(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_CREATED, &(CUpti_ResourceData){.context = context});
}

CUstream new_stream(uint32_t id) { return memcpy(malloc(sizeof(struct CUstream_st)), &(struct CUstream_st){context, id}, sizeof(struct CUstream_st)); }

/* ---- Calls ---- */

static void notify(const char *name, CUpti_ApiCallbackSite site, uint32_t id, const void *parameters, int status) {
    CUpti_CallbackData data = {.callbackSite = site, .functionName = name, .functionReturnValue = &status,
                               .functionParams = parameters, .context = context, .correlationId = id};
    EACH_CALL(call) if (tool && !strcmp(call->name, name)) tool->notify(call->domain, call->id, &data);
}

static void notify_of_node(CUpti_CallbackIdResource id, CUgraphNode node, CUgraphNode original) {
    CUpti_GraphData graph = {.node = node, .originalNode = original};
    if (tool) tool->notify(CUPTI_CB_DOMAIN_RESOURCE, id, &(CUpti_ResourceData){context, .resourceDescriptor = &graph});
}

#define REPORT(type, ...) (tool ? tool->report(&(type){__VA_ARGS__}, sizeof(type)) : (void)0)
#define TIMED(ns) .start = now, .end = now + ns, .correlationId = id
#define QUEUED(ns) TIMED(ns), .deviceId = context->device, .contextId = context->id, .streamId = 7
#define IN_GRAPH(node) .graphNodeId = node, .graphId = node >> 32

static void overhead(CUpti_ActivityOverheadKind kind, uint32_t id, uint64_t now, void *details) {
    REPORT(CUpti_ActivityOverhead3, .kind = CUPTI_ACTIVITY_KIND_OVERHEAD, .overheadKind = kind, TIMED(40), .overheadData = details);
}

/* Some names make things happen. */
static void run_kernel(const char *name, uint32_t id, uint64_t now, uint64_t node) {
    if (!strcmp(name, "unfinished")) now = 0;
    if (!strcmp(name, "first use")) overhead(CUPTI_ACTIVITY_OVERHEAD_LAZY_FUNCTION_LOADING, id, now, NULL);
    if (!strcmp(name, "new buffer")) { /* for this thread, and for one that makes no calls, such as one that flushes */
        overhead(CUPTI_ACTIVITY_OVERHEAD_ACTIVITY_BUFFER_REQUEST, id, now, NULL);
        overhead(CUPTI_ACTIVITY_OVERHEAD_ACTIVITY_BUFFER_REQUEST, 0, now, NULL);
    }
    if (!strcmp(name, "full queue"))
        overhead(CUPTI_ACTIVITY_OVERHEAD_COMMAND_BUFFER_FULL, id, now, malloc(sizeof(CUpti_ActivityOverheadCommandBufferFullData)));
    if (!strcmp(name, "fatal")) tool->fail();
    else if (!strcmp(name, "overflow")) tool->drop();
    else REPORT(CUpti_ActivityKernel10, .kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = name, QUEUED(1500), IN_GRAPH(node),
                .gridX = 4, .gridY = 3, .gridZ = 2, .blockX = 128, .blockY = 1, .blockZ = 1, .registersPerThread = 40,
                .staticSharedMemory = 1024, .dynamicSharedMemory = 48);
}

static void run_copy(uint32_t id, uint64_t now, uint64_t node) {
    REPORT(CUpti_ActivityMemcpy6, .kind = CUPTI_ACTIVITY_KIND_MEMCPY, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, .bytes = 64,
           .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE, QUEUED(10), IN_GRAPH(node));
}

/* Runs a kernel, or without one a copy. */
static void launch(const char *kernel, uint32_t id, uint64_t now, uint64_t node) {
    if (capturing) {
        captured[node_count] = (struct CUgraphNode_st){(uint64_t)last_graph << 32 | node_count, kernel};
        notify_of_node(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, &captured[node_count++], NULL);
    } else if (kernel) {
        run_kernel(kernel, id, now, node);
    } else {
        run_copy(id, now, node);
    }
}

static void instantiate(void) {
    last_graph++;
    for (int i = 0; i < node_count; i++) {
        executable[i] = (struct CUgraphNode_st){(uint64_t)last_graph << 32 | i, captured[i].kernel};
        notify_of_node(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, &executable[i], NULL);
        notify_of_node(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, &executable[i], &captured[i]);
    }
}

/* Only tells the tool of a call with these parameters and this outcome. */
void cuda_call_with(const char *name, const void *parameters, int status) {
    notify(name, CUPTI_API_ENTER, 0, parameters, 0);
    cuInit(0);
    notify(name, CUPTI_API_EXIT, 0, parameters, status);
}

/* Makes the call `name`. A launch runs `kernel`, which must outlive it, and fails without one. */
int cuda_call(const char *name, const char *kernel) {
    uint32_t id = __atomic_add_fetch(&last_correlation, 1, __ATOMIC_RELAXED);
    int status = 0;
#define IS(text) !strcmp(name, text)
    notify(name, CUPTI_API_ENTER, id, NULL, 0);
    cuInit(0);
    void (*interlude)(void) = __atomic_exchange_n(&during_call, NULL, __ATOMIC_RELAXED);
    if (interlude) interlude();
    uint64_t now = tool ? tool->now() : 0;
    if (IS("cudaLaunchKernel")) notify("cuLaunchKernel", CUPTI_API_ENTER, id, NULL, 0);
    if (strstr(name, "LaunchKernel") && !kernel) status = cudaErrorInvalidConfiguration;
    if ((strstr(name, "LaunchKernel") && kernel) || IS("cudaMemcpy")) launch(kernel, id, now, 0);
    if (IS("cudaLaunchKernel")) notify("cuLaunchKernel", CUPTI_API_EXIT, id, NULL, status);
    if (IS("cudaStreamBeginCapture")) capturing = true, capture_is_invalid = false, node_count = 0, last_graph++;
    if (IS("cuCtxSynchronize") && capturing) capture_is_invalid = true, status = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (IS("cudaStreamEndCapture")) capturing = false, status = capture_is_invalid ? cudaErrorStreamCaptureInvalidated : 0;
    if (IS("cudaGraphInstantiateWithFlags")) instantiate();
    for (int i = 0; IS("cudaGraphLaunch") && i < node_count; i++) launch(executable[i].kernel, id, now + i, executable[i].id);
    if (IS("cudaMemcpyPeer"))
        REPORT(CUpti_ActivityMemcpyPtoP4, .kind = CUPTI_ACTIVITY_KIND_MEMCPY2, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP, .bytes = 65,
               QUEUED(20), .srcDeviceId = context->device, .dstDeviceId = 1 - context->device);
    if (IS("cudaMemset")) REPORT(CUpti_ActivityMemset4, .kind = CUPTI_ACTIVITY_KIND_MEMSET, .value = 1, .bytes = 66, QUEUED(30));
    if (IS("cudaMalloc") || IS("cudaFree"))
        REPORT(CUpti_ActivityMemory4, .kind = CUPTI_ACTIVITY_KIND_MEMORY2, .memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
               .memoryOperationType = IS("cudaFree") ? CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE : CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION,
               .address = 0x7f0000000000, .bytes = 4096, .timestamp = now, .deviceId = context->device, .correlationId = id);
    if (IS("cudaDeviceSynchronize") && kernel) raise(SIGKILL); /* hangs, and is killed */
    notify(name, CUPTI_API_EXIT, id, NULL, status);
    return status;
}

/* ---- The driver's own functions ---- */

CUresult cuInit(unsigned) {
    const char *injected = started ? NULL : getenv("CUDA_INJECTION64_PATH");
    started = true;
    if (injected && strcmp(injected, "none")) ((int (*)(void))dlsym(dlopen(injected, RTLD_NOW), "InitializeInjection"))();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = atoi(getenv("DRIVER_VERSION") ?: "13030"), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult cuDeviceGetName(char *name, int length, CUdevice) { return snprintf(name, length, "Stand-in GPU"), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { return *bytes = 1 << 30, CUDA_SUCCESS; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return memset(uuid, 0xaa + device, sizeof *uuid), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { return *primary = &contexts[1 - device], CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext chosen) { return context = chosen, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { return cuda_call("cuCtxSynchronize", NULL); }
CUresult cuModuleLoadData(CUmodule *, const void *) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) { return *function = (CUfunction)strdup(name), CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **, void **) {
    return cuda_call("cuLaunchKernel", (const char *)function);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? 108
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 6 : -1;
    return CUDA_SUCCESS;
}
