// Reads torch_npu's allocator through its own interface. It reports no block or failure to PyTorch, and before 2.13
// PyTorch could not read its statistics either.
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

// An older allocator takes no tracker, and is only read.
template <typename Allocator, typename Tracker>
auto attach(Allocator* allocator, Tracker tracker, int) -> decltype(allocator->attachAllocatorTraceTracker(tracker)) {
    allocator->attachAllocatorTraceTracker(tracker);
}
template <typename Allocator, typename Tracker>
void attach(Allocator*, Tracker, long) {}

// Once the allocator has been set up. A tracker cannot be taken away again, so there is only ever one.
extern "C" OPTAP_EXPORT void optap_npu_follow_blocks(optap_block_listener* note_block, optap_failure_listener* note_failure) try {
    using c10_npu::NPUCachingAllocator::TraceEntry;
    static std::atomic<bool> is_attached;
    if (is_attached.exchange(true)) return;
    auto tracker = [=](const TraceEntry& entry) {
        auto* block = reinterpret_cast<const void*>(entry.addr_);
        if (entry.action_ == TraceEntry::ALLOC) note_block(entry.device_, block, entry.size_);
        if (entry.action_ == TraceEntry::FREE_REQUESTED) note_block(entry.device_, block, -entry.size_);
        optap_allocator_levels levels;  // the allocator's lock, which this thread holds, is recursive
        if (entry.action_ == TraceEntry::OOM && optap_npu_read_levels(entry.device_, &levels))
            note_failure(entry.device_, entry.size_, &levels);
    };
    attach(c10_npu::NPUCachingAllocator::get(), tracker, 0);
} catch (const std::exception&) {  // as a pluggable allocator does; the memory then has no lines
}
