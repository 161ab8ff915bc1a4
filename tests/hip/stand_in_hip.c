/* Stands in for libamdhip64, with two devices that run nothing. As in ROCm 6, every call sets the last error,
 * tiny copies are made by the CPU, long ones in pieces, and fills by a kernel. ROCM_5 leaves out what came later. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

#define PIECE_BYTES 1000

struct kernel {
    const void *stub;
    char name[128];
    bool loaded;
};

struct task {
    struct kernel *kernel;
    hip_dim3 work_items, block;
};

struct stream {
    int device, capturing, captured;
    struct task graph[8];
};

static struct tracer tracer;
static struct kernel kernels[32] = {{.name = "__amd_rocclr_fillBufferAligned"}};
static int kernel_count = 1;
static __thread int device, last_error;

static void register_table(void) {
#ifndef ROCM_5
    rocprofiler_register_library_api_table("hip", NULL, 0, (void *[]){&tracer}, 1, &(uint64_t){0});
#endif
}

static int end(int status) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_table);
    return last_error = status;
}

static struct stream *real(void *stream) { return (uintptr_t)stream > 2 ? stream : NULL; }
static int device_of(void *stream) { return real(stream) ? real(stream)->device : device; }

static void announce(struct kernel *kernel, bool loaded) {
    char symbol[160];
    snprintf(symbol, sizeof symbol, "%s.kd", kernel->name);
    if (tracer.symbol && kernel->loaded != loaded) tracer.symbol(kernel - kernels + 1, symbol, loaded);
    kernel->loaded = loaded;
}

static void *dispatch(void *arguments) {
    struct stream *one = arguments;
    tracer.dispatch(one->device, one->graph->kernel - kernels + 1, one->graph->work_items, one->graph->block);
    return NULL;
}

static int run(struct task task, void *stream) {
    API_CALL;
    if (end(task.kernel && task.block.x ? 0 : 9)) return last_error;
    announce(task.kernel, true);
    struct stream one = {device_of(stream), .graph = {task}};
    pthread_t worker;
    if (task.kernel != kernels && !(real(stream) && real(stream)->capturing))
        make_command(COMMAND_KERNEL, one.device, 1000 + task.work_items.x, 0, task.kernel->name);
    if (real(stream) && real(stream)->capturing) {
        real(stream)->graph[real(stream)->captured++] = task;
    } else if (tracer.dispatch && getenv("AMD_DIRECT_DISPATCH")) {
        pthread_create(&worker, NULL, dispatch, &one);
        pthread_join(worker, NULL);
    } else if (tracer.dispatch) {
        dispatch(&one);
    }
    return 0;
}

static int launch(struct kernel *kernel, hip_dim3 grid, hip_dim3 block, void *stream) {
    return run((struct task){kernel, {grid.x * block.x, grid.y * block.y, grid.z * block.z}, block}, stream);
}

static struct kernel *add_kernel(const void *stub, const char *name) {
    kernels[kernel_count].stub = stub;
    strcpy(kernels[kernel_count].name, name);
    return &kernels[kernel_count++];
}

static struct kernel *kernel_of(const void *stub) {
    for (int i = 1; i < kernel_count; i++)
        if (kernels[i].stub == stub) return &kernels[i];
    return NULL;
}

void __hipRegisterFunction(void **modules, const void *stub, char *symbol, const char *name) {
    end(0);
    add_kernel(stub, name);
}

int hipModuleGetFunction(struct kernel **out, void *module, const char *name) {
    return end(!(*out = add_kernel(NULL, name)));
}

int hipModuleUnload(struct kernel *only_function) {
    announce(only_function, false);
    return end(0);
}

#define ALIAS(name, target) int name() __attribute__((alias(#target)));
#define MODULE_LAUNCH \
    struct kernel *kernel, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, size_t shared, \
        void *stream

int hipLaunchKernel(const void *stub, hip_dim3 grid, hip_dim3 block, void **values, size_t shared, void *stream) {
    return launch(kernel_of(stub), grid, block, stream);
}
ALIAS(hipLaunchKernel_spt, hipLaunchKernel)
ALIAS(hipExtLaunchKernel, hipLaunchKernel)
ALIAS(hipLaunchCooperativeKernel, hipLaunchKernel)

int hipModuleLaunchKernel(MODULE_LAUNCH) { return launch(kernel, (hip_dim3){x, y, z}, (hip_dim3){bx, by, bz}, stream); }
ALIAS(hipModuleLaunchCooperativeKernel, hipModuleLaunchKernel)

int hipExtModuleLaunchKernel(MODULE_LAUNCH) { return run((struct task){kernel, {x, y, z}, {bx, by, bz}}, stream); }

/* Through the other's exported name, so that one launch passes two hooks. */
int _Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j(MODULE_LAUNCH) {
    return hipExtModuleLaunchKernel(kernel, x, y, z, bx, by, bz, shared, stream);
}

int hipLaunchKernelExC(const struct hip_launch_config *config, const void *stub) {
    return config ? launch(kernel_of(stub), config->grid, config->block, config->stream) : end(1);
}

int hipDrvLaunchKernelEx(const struct hip_driver_launch_config *config, struct kernel *kernel) {
    return launch(kernel, config->grid, config->block, config->stream);
}

int hipExtLaunchMultiKernelMultiDevice(const struct hip_launch *list, int count) {
    API_CALL;
    for (int i = 0; i < count; i++) launch(kernel_of(list[i].stub), list[i].grid, list[i].block, list[i].stream);
    return last_error;
}

static struct hip_launch_config configured;

int hipConfigureCall(hip_dim3 grid, hip_dim3 block, size_t shared, void *stream) {
    configured = (struct hip_launch_config){grid, block, shared, stream};
    return end(0);
}

int hipLaunchByPtr(const void *stub) {
    return launch(kernel_of(stub), configured.grid, configured.block, configured.stream);
}

/* A graph is the stream that was captured. */
int hipStreamBeginCapture(struct stream *stream) { return end(!(stream->capturing = 1)); }
int hipStreamEndCapture(struct stream *stream, void **graph) {
    return *graph = stream, stream->capturing = 0, end(atoi(getenv("HIP_CAPTURE_ERROR") ?: "0"));
}
int hipStreamIsCapturing(void *stream, int *status) {
    return *status = real(stream) && real(stream)->capturing, end(stream ? 0 : 906);
}

int hipGraphLaunch(struct stream *graph, void *stream) {
    API_CALL;
    for (int i = 0; i < graph->captured; i++) run(graph->graph[i], stream);
    return end(0);
}

int hipMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
    API_CALL;
    if (end(to ? 0 : 1)) return last_error;
    uint32_t command = kind == 1 ? COMMAND_WRITE : kind == 2 ? COMMAND_READ : COMMAND_COPY;
    if (bytes > 16) make_command(command, device_of(stream), bytes, bytes, NULL);
    uint64_t agent = AGENT_OF(device_of(stream));
    for (size_t done = 0; tracer.copy && bytes > 16 && done < bytes; done += PIECE_BYTES)
        tracer.copy(kind + 1, kind == 2 ? CPU_AGENT : agent, kind == 1 ? CPU_AGENT : agent,
                    bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES);
    return 0;
}
ALIAS(hipMemcpyWithStream, hipMemcpyAsync)

int hipMemcpy(void *to, const void *from, size_t bytes, int kind) {
    return hipMemcpyAsync(to, from, bytes, kind, NULL);
}

int hipMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t bytes) {
    API_CALL;
    make_command(COMMAND_COPY, device, bytes, bytes, NULL);
    if (!end(0) && tracer.copy) tracer.copy(4, AGENT_OF(to_device), AGENT_OF(from_device), bytes);
    return 0;
}

int hipMemsetAsync(void *to, int value, size_t bytes, void *stream) {
    API_CALL;
    make_command(COMMAND_FILL, device_of(stream), bytes, bytes, NULL);
    launch(kernels, (hip_dim3){1, 1, 1}, (hip_dim3){64, 1, 1}, stream);
    return bytes % 4 ? launch(kernels, (hip_dim3){1, 1, 1}, (hip_dim3){1, 1, 1}, stream) : 0; /* the unaligned end */
}

static __thread void *last_freed;

int hipMalloc(void **out, size_t bytes) { return last_freed = NULL, end((*out = malloc(bytes)) ? 0 : 2); }
ALIAS(hipMallocAsync, hipMalloc)
ALIAS(hipMallocManaged, hipMalloc)
ALIAS(hipHostMalloc, hipMalloc)

int hipMallocPitch(void **out, size_t *pitch, size_t width, size_t height) {
    return hipMalloc(out, (*pitch = (width + 255) / 256 * 256) * height);
}

int hipFree(void *address) {
    if (address && address == last_freed) abort();
    free(last_freed = address);
    return end(0);
}
ALIAS(hipHostFree, hipFree)
int hipFreeAsync(void *address, void *stream) { return stream == (void *)1 ? end(400) : hipFree(address); }

int hipDeviceSynchronize(void) { return finish_commands(), end(0); }
ALIAS(hipStreamSynchronize, hipDeviceSynchronize)
ALIAS(hipMemcpy2DAsync, hipDeviceSynchronize)
ALIAS(hipMemcpyDtoH, hipDeviceSynchronize)
ALIAS(hipMemsetD32, hipDeviceSynchronize)
ALIAS(hipMemMap, hipDeviceSynchronize)
ALIAS(hipMemUnmap, hipDeviceSynchronize)

int hipStreamCreate(struct stream **out) { return (*out = calloc(1, sizeof **out))->device = device, end(0); }
int hipSetDevice(int ordinal) { return ordinal < 0 || ordinal > 1 ? end(101) : (device = ordinal, end(0)); }
int hipGetDevice(int *ordinal) { return *ordinal = device, end(0); }
int hipGetDeviceCount(int *count) { return *count = getenv("HIP_NO_DEVICE") ? 0 : 2, end(*count ? 0 : 100); }
int hipModuleLoadData(void **module, const char *image) { return end(strcmp(image, "code") ? 200 : 0); }
int hipPeekAtLastError(void) { return last_error; }

static int describe(char *properties, int ordinal, struct hip_properties_layout at) {
    strcpy(properties, ordinal ? "" : "Stand-in GPU");
    strcpy(properties + at.target, ordinal ? "gfx942:sramecc+:xnack-" : "gfx90a:sramecc+:xnack+");
    if (at.uuid) memcpy(properties + at.uuid, ordinal ? "0123456789abcde1" : "0123456789abcde0", 16);
    *(size_t *)(properties + at.memory_bytes) = 64ull << 30;
    *(int *)(properties + at.cores) = 104 + ordinal;
    *(int *)(properties + at.pci_domain) = 1;
    *(int *)(properties + at.pci_bus) = PCI_BUS_OF(ordinal);
    return end(0);
}

int hipGetDeviceProperties(char *out, int ordinal) {
    return describe(out, ordinal, (struct hip_properties_layout)HIP_PROPERTIES_5);
}

#ifndef ROCM_5
int hipGetDevicePropertiesR0600(char *out, int ordinal) {
    return describe(out, ordinal, (struct hip_properties_layout)HIP_PROPERTIES_6);
}

const char *hipKernelNameRef(struct kernel *kernel) { return kernel->name; }
const char *hipKernelNameRefByPtr(const void *stub) { return kernel_of(stub)->name; }

/* Its own address for the function, which no symbol lookup gave it. */
static int own_launch() __attribute__((alias("hipLaunchKernel")));
int hipGetProcAddress(const char *name, void **out) { return *out = own_launch, end(0); }
#endif
