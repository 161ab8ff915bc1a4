/* What joins the stand-ins for the driver and for CUPTI, as a private interface does the real ones. */
#include <cupti.h>
#include <stdbool.h>

/* The program's handles point to these. */
struct CUctx_st {
    uint32_t id, device;
};
struct CUstream_st {
    CUcontext context;
    uint32_t id;
};
struct CUgraphNode_st {
    uint64_t id; /* its graph's is the upper half */
    const char *kernel; /* NULL for a copy */
};

/* NULL until CUPTI is loaded. */
extern const struct tool {
    void (*notify)(CUpti_CallbackDomain domain, uint32_t id, const void *data);
    void (*report)(const void *record, size_t bytes);
    uint64_t (*now)(void);
    void (*drop)(void);
    void (*fail)(void);
    int (*features_enabled)(void);
} *tool;

static const struct call {
    CUpti_CallbackDomain domain;
    uint32_t id;
    const char *name, *versioned;
} CALLS[] = {
#define RUNTIME(name, version) \
    {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_##name##_v##version, #name, #name "_v" #version}
    RUNTIME(cudaLaunchKernel, 7000), RUNTIME(cudaMemcpy, 3020), RUNTIME(cudaMemcpyPeer, 4000),
    RUNTIME(cudaMemset, 3020), RUNTIME(cudaMalloc, 3020), RUNTIME(cudaFree, 3020), RUNTIME(cudaGetDevice, 3020),
    RUNTIME(cudaGraphLaunch, 10000), RUNTIME(cudaDeviceSynchronize, 3020),
    RUNTIME(cudaMallocPitch, 3020), RUNTIME(cudaMalloc3D, 3020), RUNTIME(cudaMemcpy2D, 3020),
    RUNTIME(cudaMemcpyAsync_ptsz, 7000), RUNTIME(cudaStreamBeginCapture, 10000), RUNTIME(cudaStreamEndCapture, 10000),
    RUNTIME(cudaGraphInstantiateWithFlags, 11040), RUNTIME(cudaEventRecord, 3020), RUNTIME(cudaEventDestroy, 3020),
    RUNTIME(cudaEventSynchronize, 3020), RUNTIME(cudaEventQuery, 3020), RUNTIME(cudaStreamWaitEvent, 3020),
    RUNTIME(cudaStreamSynchronize, 3020), RUNTIME(cudaStreamSynchronize_ptsz, 7000),
#define DRIVER(name) {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name, #name, #name}
    DRIVER(cuLaunchKernel), DRIVER(cuMemAlloc_v2), DRIVER(cuMemMap), DRIVER(cuMemcpyHtoD_v2), DRIVER(cuMemsetD32_v2),
    DRIVER(cuMemsetD2D16_v2), DRIVER(cuCtxSynchronize), DRIVER(cuEventRecordWithFlags)};
#define EACH_CALL(call) for (const struct call *call = CALLS; call < CALLS + sizeof CALLS / sizeof *CALLS; call++)
