// Stands in for an accelerator's PyTorch backend: an allocator that keeps statistics or reports its blocks, and a kernel launch.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>

#include "optap.h"

namespace {

struct StandInAllocator : c10::DeviceAllocator {
    c10::CachingDeviceAllocator::DeviceStats stats;

    c10::DataPtr allocate(size_t) override { return {}; }
    void copy_data(void*, const void*, size_t) const override {}
    bool initialized() override { return true; }
    void emptyCache(c10::MempoolId_t) override {}
    void recordStream(const c10::DataPtr&, c10::Stream) override {}
    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
        return device == 1 ? stats : c10::CachingDeviceAllocator::DeviceStats();
    }
    void resetAccumulatedStats(c10::DeviceIndex) override {}
    void resetPeakStats(c10::DeviceIndex) override {}
} allocator;

c10::impl::FakeGuardImpl<c10::DeviceType::PrivateUse1> guard;

}  // namespace

extern "C" void hold(int64_t allocated, int64_t reserved) {
    auto& bytes = allocator.stats.allocated_bytes[0];
    bytes.current = allocated;
    bytes.peak = std::max(bytes.peak, allocated);
    allocator.stats.reserved_bytes[0].current = reserved;
    c10::SetAllocator(c10::DeviceType::PrivateUse1, &allocator);
    c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::PrivateUse1, &guard);
}

// As CUDA's allocator does, for every block.
extern "C" void report(void* block, int64_t change) {
    static int64_t allocated;
    c10::reportMemoryUsageToProfiler(block, change, allocated += change, 1 << 30, {c10::DeviceType::PrivateUse1, 0});
}

extern "C" void fail(int64_t bytes) {
    c10::reportOutOfMemoryToProfiler(bytes, 11 << 20, 1 << 30, {c10::DeviceType::PrivateUse1, 0});
}

extern "C" void launch() {
    optap_kernel_record kernel{};
    kernel.origin = optap_current_origin(nullptr);
    kernel.name = optap_intern_string("fused_kernel");
    kernel.start_ns = optap_now();
    kernel.duration_ns = 1000;
    optap_record_kernel(&kernel);
}
