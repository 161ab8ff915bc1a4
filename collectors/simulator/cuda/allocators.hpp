// Device memory, which lies in the host's and is counted as PyTorch's caching allocator would count it.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StorageImpl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "calls.hpp"

namespace optap {

constexpr size_t large_bytes = 128 << 10;
constexpr int64_t block_multiple = 512, segment_multiple = 2 << 20;

inline int64_t round_up(int64_t bytes, int64_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

// Guards the statistics and the pinned ranges.
inline std::mutex memory_lock;

inline c10::DataPtr from_heap(size_t bytes) {
    void* data = nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, !bytes || !posix_memalign(&data, 64, bytes), "the host has no room for ", bytes,
                     " more bytes of the simulated device's data: add --no-compute");
    return {data, data, c10::GetDefaultCPUAllocator()->raw_deleter(), c10::kCPU};
}

// Pages that are never written take no memory.
inline c10::DataPtr zeros(size_t bytes) {
    if (bytes < large_bytes) {
        c10::DataPtr memory = from_heap(bytes);
        if (bytes) std::memset(memory.get(), 0, bytes);
        return memory;
    }
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "the host has no addresses for a tensor of ", bytes, " bytes");
    madvise(data, bytes, MADV_NOHUGEPAGE);
    return c10::InefficientStdFunctionContext::makeDataPtr(data, [bytes](void* start) { munmap(start, bytes); }, c10::kCPU);
}

inline std::array<c10::CachingDeviceAllocator::DeviceStats, most_devices>& statistics =
    *new std::array<c10::CachingDeviceAllocator::DeviceStats, most_devices>;  // tensors may be freed during exit

// The memory of a storage on the device, or of a placeholder on the host.
struct Block {
    c10::DataPtr memory;
    size_t bytes;
    c10::Device device;
    bool is_placeholder = false, is_counted = false;

    static c10::DataPtr make(c10::DataPtr memory, size_t bytes, c10::Device device) {
        auto* block = new Block{std::move(memory), bytes, device, device.is_cpu()};
        if (!this_thread.is_fusing) block->count();
        return {block->memory.get(), block, release, device};
    }

    static Block* of(c10::StorageImpl* storage) { return storage->_mutable_data_ptr_no_checks().cast_context<Block>(release); }

    void count() {
        if (bytes && device.is_cuda() && !std::exchange(is_counted, true)) report(1);
    }

  private:
    static void release(void* context) {
        std::unique_ptr<Block> block(static_cast<Block*>(context));
        if (block->is_counted) block->report(-1);
        if (block->bytes < large_bytes || block->device.is_cpu()) return;
        Call call("optap::emulation");  // unmapping takes far longer than a cache would
        block.reset();
    }

    void report(int64_t sign) const {
        int64_t rounded = round_up(bytes, block_multiple);
        declared(device.index());
        std::lock_guard hold(memory_lock);
        auto& stats = statistics[device.index()];
        auto add = [sign](auto& stat, int64_t amount) { sign > 0 ? stat[0].increase(amount) : stat[0].decrease(amount); };
        add(stats.allocation, 1), add(stats.active, 1), add(stats.requested_bytes, bytes);
        add(stats.allocated_bytes, rounded), add(stats.active_bytes, rounded);
        auto &allocated = stats.allocated_bytes[0], &reserved = stats.reserved_bytes[0];
        if (allocated.current > reserved.current) reserved.increase(round_up(allocated.current - reserved.current, segment_multiple));
        c10::reportMemoryUsageToProfiler(memory.get(), sign * rounded, allocated.current, reserved.current, device);
    }
};

// It never refuses for want of device memory, so that a prediction can say how much is missing.
struct DeviceAllocator final : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t bytes) override {
        return Block::make(settings.computes ? from_heap(bytes) : zeros(bytes), bytes, {c10::kCUDA, this_thread.device});
    }

    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
    bool initialized() override { return true; }
    void recordStream(const c10::DataPtr&, c10::Stream) override {}

    void emptyCache(c10::MempoolId_t) override {
        std::lock_guard hold(memory_lock);
        for (auto& stats : statistics)
            stats.reserved_bytes[0].decrease(stats.reserved_bytes[0].current - round_up(stats.allocated_bytes[0].current, segment_multiple));
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
        std::lock_guard hold(memory_lock);
        return statistics.at(index);
    }

    void resetAccumulatedStats(c10::DeviceIndex index) override { reset(index, &c10::CachingAllocator::Stat::reset_accumulated); }
    void resetPeakStats(c10::DeviceIndex index) override { reset(index, &c10::CachingAllocator::Stat::reset_peak); }

    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
        return {std::max<int64_t>(0, settings.memory_bytes - getDeviceStats(index).reserved_bytes[0].current), settings.memory_bytes};
    }

  private:
    static void reset(c10::DeviceIndex index, void (c10::CachingAllocator::Stat::*how)()) {
        std::lock_guard hold(memory_lock);
        auto& all = statistics.at(index);
        for (auto* stat : {&all.allocation, &all.active, &all.requested_bytes, &all.allocated_bytes, &all.active_bytes, &all.reserved_bytes})
            ((*stat)[0].*how)();
    }
};

// What the emulation allocates is no part of the host's memory, so it goes past the probe.
struct HostAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        return this_thread.open_calls ? from_heap(bytes) : c10::GetDefaultCPUAllocator()->allocate(bytes);
    }

    c10::DeleterFnPtr raw_deleter() const override { return c10::GetDefaultCPUAllocator()->raw_deleter(); }
    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct PinnedAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
        std::lock_guard hold(memory_lock);
        if (data) ends_[data] = static_cast<char*>(data) + bytes;
        return {data, data, release, c10::kCPU};
    }

    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

    static bool holds(const void* data) {
        std::lock_guard hold(memory_lock);
        auto after = ends_.upper_bound(data);
        return after != ends_.begin() && data < (--after)->second;
    }

  private:
    static void release(void* data) {
        std::lock_guard{memory_lock}, ends_.erase(data);
        c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    }

    static inline std::map<const void*, const void*>& ends_ = *new std::map<const void*, const void*>;
};

inline DeviceAllocator* const device_allocator = new DeviceAllocator;
inline HostAllocator* const host_allocator = new HostAllocator;
inline PinnedAllocator* const pinned_allocator = new PinnedAllocator;

// Gives up the data of a storage on the host, unless something else, such as NumPy, may point into it.
inline void make_placeholder(c10::StorageImpl* storage) {
    if (storage->resizable() && storage->data_ptr().get_deleter() == host_allocator->raw_deleter())
        storage->set_data_ptr_noswap(Block::make(zeros(storage->nbytes()), storage->nbytes(), c10::kCPU));
}

inline void install_allocators() {
    pthread_atfork([] { memory_lock.lock(); }, [] { memory_lock.unlock(); }, [] { memory_lock.unlock(); });
    c10::SetAllocator(c10::kCUDA, device_allocator);
    c10::SetCPUAllocator(host_allocator);
}

}  // namespace optap
