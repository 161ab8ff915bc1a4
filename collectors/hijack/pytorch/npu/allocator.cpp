// Reads torch_npu's allocator through its own interface, which was not one that PyTorch knows before 2.13.
#include "../allocator_levels.h"
#include "optap.h"
#include "torch_npu/csrc/core/npu/NPUCachingAllocator.h"

extern "C" OPTAP_EXPORT bool optap_npu_read_levels(int device, optap_allocator_levels* levels) {
    auto* allocator = c10_npu::NPUCachingAllocator::get();
    if (!allocator || !allocator->initialized()) return false;
    auto stats = allocator->getDeviceStats(device);
    *levels = {stats.allocated_bytes[0].current, stats.allocated_bytes[0].peak, stats.reserved_bytes[0].current};
    return true;
}
