/* A layer that makes PoCL stand in for another driver, in the way that QUIRK names. Above optap's
 * layer, it stands for one of the user's. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_0_APIS
#include <CL/cl_layer.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const cl_icd_dispatch *below;
static cl_icd_dispatch hooks;

static int has(const char *quirk) { return !strcmp(getenv("QUIRK"), quirk); }

static cl_int profiling_info(cl_event event, cl_profiling_info question, size_t room, void *answer, size_t *size) {
    static cl_ulong first;
    static int ends;
    cl_ulong *time = answer;
    cl_int status = below->clGetEventProfilingInfo(event, question, room, answer, size);
    if (status != CL_SUCCESS && has("complaining")) puts("asked for times too early");
    if (status != CL_SUCCESS) return status;
    if (!first) first = *time;
    if (has("drift")) *time += (1ul << 60) + (long)(*time - first) / 200;
    if (has("no_queued") && question == CL_PROFILING_COMMAND_QUEUED) *time = 0;
    if (has("bad_times") && question == CL_PROFILING_COMMAND_END && ++ends < 3) *time = ends == 1 ? 1 : *time << 1;
    errno = EILSEQ;
    return status;
}

static cl_int device_info(cl_device_id device, cl_device_info question, size_t room, void *answer, size_t *size) {
    if (question == CL_DEVICE_TYPE) return *(cl_device_type *)answer = CL_DEVICE_TYPE_GPU, CL_SUCCESS;
    if (question == CL_DEVICE_VENDOR) return strcpy(answer, "NVIDIA Corporation"), CL_SUCCESS;
    if (question == CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) return *(cl_uint *)answer = 8, CL_SUCCESS;
    if (question == CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV) return *(cl_uint *)answer = 6, CL_SUCCESS;
    return below->clGetDeviceInfo(device, question, room, answer, size);
}

static cl_command_queue create_queue(cl_context context, cl_device_id device, cl_command_queue_properties flags,
                                     cl_int *error) {
    if (has("telling")) printf("the user's layer saw flags %lu\n", flags);
    if (has("no_profiling") && flags & CL_QUEUE_PROFILING_ENABLE) return *error = CL_INVALID_QUEUE_PROPERTIES, NULL;
    return below->clCreateCommandQueue(context, device, flags, error);
}

/* Some drivers build one function on another, and reach that through the loader. */
static cl_int enqueue_task(cl_command_queue queue, cl_kernel kernel, cl_uint count, const cl_event *waits,
                           cl_event *event) {
    size_t one = 1;
    cl_int status = clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, count, waits, event);
    return status ? status : clFlush(queue);
}

static cl_mem create_buffer(cl_context context, const cl_mem_properties *properties, cl_mem_flags flags, size_t size,
                            void *host, cl_int *error) {
    return properties ? NULL : clCreateBuffer(context, flags, size, host, error);
}

/* PoCL lacks this function. The stand-in fails if asked to switch profiling off. */
static cl_int set_property(cl_command_queue queue, cl_command_queue_properties flags, cl_bool enable,
                           cl_command_queue_properties *old) {
    if (flags && !enable) return CL_INVALID_VALUE;
    return below->clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof *old, old, NULL);
}

cl_int clGetLayerInfo(cl_layer_info question, size_t room, void *answer, size_t *size) {
    if (question != CL_LAYER_API_VERSION || room < sizeof(cl_layer_api_version)) return CL_INVALID_VALUE;
    if (size) *size = sizeof(cl_layer_api_version);
    *(cl_layer_api_version *)answer = CL_LAYER_API_VERSION_100;
    return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint count, const cl_icd_dispatch *target, cl_uint *hook_count, const cl_icd_dispatch **table) {
    below = target;
    hooks.clGetEventProfilingInfo = profiling_info;
    hooks.clCreateCommandQueue = create_queue;
    hooks.clSetCommandQueueProperty = set_property;
    if (has("nested")) hooks.clEnqueueTask = enqueue_task;
    if (has("nested")) hooks.clCreateBufferWithProperties = create_buffer;
    if (has("gpu")) hooks.clGetDeviceInfo = device_info;
    *hook_count = count < sizeof hooks / sizeof(void *) ? count : sizeof hooks / sizeof(void *);
    *table = &hooks;
    return CL_SUCCESS;
}
