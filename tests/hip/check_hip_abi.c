/* Compiles only if abi.h agrees with HIP's header. */
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

#include "abi.h"

#define SAME(ours, our_field, theirs, their_field) \
    _Static_assert(offsetof(struct ours, our_field) == offsetof(theirs, their_field), #their_field);

_Static_assert(HIP_ERROR_NOT_SUPPORTED == hipErrorNotSupported, "");
_Static_assert(HIP_ERROR_CAPTURE_INVALIDATED == hipErrorStreamCaptureInvalidated, "");
_Static_assert(HIP_ERROR_CAPTURE_UNJOINED == hipErrorStreamCaptureUnjoined, "");
_Static_assert(hipMemcpyHostToDevice == 1 && hipMemcpyDeviceToHost == 2 && hipMemcpyDeviceToDevice == 3, "");
_Static_assert(sizeof(struct hip_launch) == sizeof(hipLaunchParams), "");
SAME(hip_launch, block, hipLaunchParams, blockDim)
SAME(hip_launch, stream, hipLaunchParams, stream)
SAME(hip_copy_3d, destination.array, hipMemcpy3DParms, dstArray)
SAME(hip_copy_3d, extent, hipMemcpy3DParms, extent)
SAME(hip_copy_3d, kind, hipMemcpy3DParms, kind)

#if HIP_VERSION_MAJOR >= 7
_Static_assert(HIP_COPY_DEVICE_TO_DEVICE_NO_CU == hipMemcpyDeviceToDeviceNoCU, "");
_Static_assert(sizeof(struct hip_function_launch) == sizeof(hipFunctionLaunchParams), "");
SAME(hip_function_launch, stream, hipFunctionLaunchParams, hStream)
SAME(hip_launch_config, block, hipLaunchConfig_t, blockDim)
SAME(hip_launch_config, stream, hipLaunchConfig_t, stream)
SAME(hip_driver_launch_config, block, HIP_LAUNCH_CONFIG, blockDimX)
SAME(hip_driver_launch_config, stream, HIP_LAUNCH_CONFIG, hStream)
#endif

#define AT(field) offsetof(hipDeviceProp_t, field)

/* The rest is no constant expression, so it is checked by running. */
int main(void) {
#if HIP_VERSION_MAJOR >= 6
    struct hip_properties_layout ours = HIP_PROPERTIES_6;
    if (ours.uuid != AT(uuid)) return 1;
#else
    struct hip_properties_layout ours = HIP_PROPERTIES_5;
#endif
    return ours.memory_bytes != AT(totalGlobalMem) || ours.cores != AT(multiProcessorCount) ||
           ours.pci_domain != AT(pciDomainID) || ours.pci_bus != AT(pciBusID) || ours.pci_device != AT(pciDeviceID) ||
           ours.target != AT(gcnArchName) || HIP_STREAM_PER_THREAD != (void *)hipStreamPerThread;
}
