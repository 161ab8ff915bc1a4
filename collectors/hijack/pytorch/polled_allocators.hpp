// For an accelerator whose allocator does not report its blocks: reads its statistics, which hold its true peak.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/api/include/torch/version.h>
#include <unistd.h>

#include <atomic>
#include <optional>
#include <vector>

#include "allocator_levels.h"
#include "memory.hpp"

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 209
#include <c10/core/CachingDeviceAllocator.h>
#define OPTAP_HAS_DEVICE_ALLOCATOR
#endif

namespace optap {

class PolledAllocators {
  public:
    // At the end of an outermost op, while it is still open, so that a new peak is that op's.
    void poll_busy_devices() {
        if (C10_LIKELY(!has_busy_devices_.load(std::memory_order_relaxed))) return;
        int64_t now_ns = optap_now();
        if (now_ns < next_poll_ns_.load(std::memory_order_relaxed)) return;
        poll(false);
        // Some allocators ask their driver. Those get a tenth of the time, unless the thread was descheduled.
        int64_t took_ns = optap_now() - now_ns;
        next_poll_ns_ = was_slow_.exchange(took_ns > 2000) && took_ns > 2000 ? now_ns + std::min<int64_t>(10 * took_ns, 1000000) : 0;
    }

    void poll_all_devices() { poll(true); }

    // For a PrivateUse1 backend whose allocator has no interface that PyTorch knows.
    std::atomic<optap_level_reader*> backend_reader{nullptr};

  private:
    struct Polled {
        c10::Device device;
        int64_t peak_bytes = 0;
        bool is_busy = false;
    };

    C10_NOINLINE void poll(bool all) {
        if (optap_works_for_op()) return;  // another thread may hold the allocator's lock while it waits for this one
        if (taken_.exchange(true, std::memory_order_acquire)) return;
        try {
            if (!owner_ && all) find_allocator();
            if (generation_ != optap_generation()) {
                generation_ = optap_generation();
                for (Polled& polled : *devices_) polled.peak_bytes = -1;
                // A forked child cannot use the device, and may have inherited the allocator's lock held.
                if (owner_ != getpid()) devices_->clear();
            }
            bool any_is_busy = false;
            for (Polled& polled : *devices_)
                if (all || polled.is_busy) any_is_busy |= polled.is_busy = read(polled);
            has_busy_devices_.store(any_is_busy, std::memory_order_relaxed);
        } catch (const std::exception& error) {
            has_busy_devices_ = false;
            optap_warn("PyTorch's device allocator cannot be sampled: %.200s", error.what());
            return;  // and it stays taken
        }
        taken_.store(false, std::memory_order_release);
    }

    // Looked for each time, since a backend such as torch_npu is imported after torch.
    void find_allocator() {
        for (c10::DeviceType type : Memory::device_types) {
            if (!c10::impl::hasDeviceGuardImpl(type) || !levels_of(c10::Device(type, 0))) continue;
            Memory::hook_devices();
            owner_ = getpid();
            for (c10::DeviceIndex index = 0; index < c10::impl::getDeviceGuardImpl(type)->deviceCount(); index++)
                devices_->push_back({c10::Device(type, index)});
            return;
        }
    }

    // None if the allocator cannot be read, or has not been set up.
    std::optional<optap_allocator_levels> levels_of(c10::Device device) const {
        optap_allocator_levels levels;
        if (optap_level_reader* reader = device.is_privateuseone() ? backend_reader.load() : nullptr)
            return reader(device.index(), &levels) ? std::optional(levels) : std::nullopt;
#ifdef OPTAP_HAS_DEVICE_ALLOCATOR
        auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
        if (allocator && allocator->initialized()) {
            auto stats = allocator->getDeviceStats(device.index());
            return {{stats.allocated_bytes[0].current, stats.allocated_bytes[0].peak, stats.reserved_bytes[0].current}};
        }
#endif
        return std::nullopt;
    }

    // Returns whether the device is worth reading after every op.
    bool read(Polled& polled) {
        Memory::Device& device = *Memory::find(polled.device);
        if (device.reports_itself) return false;
        auto levels = levels_of(polled.device);
        if (!levels || (!levels->reserved_bytes && !device.in_use)) return false;
        auto [bytes, peak_bytes, reserved_bytes] = *levels;
        // Any change counts, since the program may reset the peak. One from before this session does not.
        if (polled.peak_bytes >= 0 && peak_bytes != polled.peak_bytes && peak_bytes > bytes)
            Memory::update(device, nullptr, 0, peak_bytes, std::max(reserved_bytes, peak_bytes));
        polled.peak_bytes = peak_bytes;
        Memory::update(device, nullptr, 0, bytes, reserved_bytes);
        return true;
    }

    std::atomic<bool> taken_{false}, has_busy_devices_{false}, was_slow_{false};
    std::atomic<int64_t> next_poll_ns_{0};
    pid_t owner_ = 0;  // zero until an allocator is found
    uint32_t generation_ = 0;
    std::vector<Polled>* devices_ = new std::vector<Polled>;  // never freed, since ops may run during exit
};

inline PolledAllocators polled_allocators;

}  // namespace optap

extern "C" OPTAP_EXPORT void optap_torch_read_levels_with(optap_level_reader* reader) {
    optap::polled_allocators.backend_reader = reader;
}

extern "C" OPTAP_EXPORT void optap_torch_note_block(int device, const void* block, int64_t change) {
    optap::Memory::note_block(device, block, change);
}

extern "C" OPTAP_EXPORT void optap_torch_note_failure(int device, int64_t bytes, const optap_allocator_levels* levels) {
    optap::Memory::note_failure(c10::Device(c10::DeviceType::PrivateUse1, device), bytes, levels->bytes, levels->reserved_bytes);
}
