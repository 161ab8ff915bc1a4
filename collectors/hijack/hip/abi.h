/* The parts of HIP's binary interface that the hooks use, so that optap builds without ROCm.
 * tests/hip/test_abi.py compares them, and each hook's parameters, with HIP's own headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HIP_ERROR_NOT_SUPPORTED 801
#define HIP_ERROR_CAPTURE_INVALIDATED 901
#define HIP_ERROR_CAPTURE_UNJOINED 904
#define HIP_STREAM_LEGACY ((void *)1)
#define HIP_STREAM_PER_THREAD ((void *)2)
#define HIP_COPY_DEVICE_TO_DEVICE_NO_CU 1024

typedef struct {
    uint32_t x, y, z;
} hip_dim3;

typedef struct {
    size_t width, height, depth;
} hip_extent;

typedef struct {
    void *address;
    size_t pitch, width, height;
} hip_pitched_pointer;

typedef struct {
    char bytes[64];
} hip_ipc_handle;

/* hipLaunchConfig_t */
struct hip_launch_config {
    hip_dim3 grid, block;
    size_t shared_bytes;
    void *stream;
};

/* HIP_LAUNCH_CONFIG */
struct hip_driver_launch_config {
    hip_dim3 grid, block;
    uint32_t shared_bytes;
    void *stream;
};

/* hipLaunchParams */
struct hip_launch {
    const void *stub;
    hip_dim3 grid, block;
    void **arguments;
    size_t shared_bytes;
    void *stream;
};

/* hipFunctionLaunchParams */
struct hip_function_launch {
    void *function;
    hip_dim3 grid, block;
    uint32_t shared_bytes;
    void *stream;
    void **arguments;
};

/* hipMemcpy3DParms */
struct hip_copy_3d {
    struct {
        void *array;
        hip_extent position;
        hip_pitched_pointer pointer;
    } source, destination;
    hip_extent extent; /* its width counts elements if either side is an array, else bytes */
    int kind;
};

/* Offsets in hipDeviceProp_t, which starts with `char name[256]`. ROCm 6 rearranged it. */
struct hip_properties_layout {
    size_t uuid, memory_bytes, cores, pci_domain, pci_bus, pci_device, target;
};
#define HIP_PROPERTIES_5 {0, 256, 336, 364, 368, 372, 396}
#define HIP_PROPERTIES_6 {256, 288, 388, 592, 584, 588, 1160}
