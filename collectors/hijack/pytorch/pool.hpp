// Records the tensor memory in use on one device: every new peak, the level when it has moved, and large blocks.
// A record for every block would double the cost of small ops.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "holders.hpp"
#include "optap.h"

namespace optap {

class Pool {
  public:
    // Under a budget. Blocks that are followed only in some steps would give wrong totals, and the wrong holders.
    static inline std::atomic<bool> levels_only;

    Holders holders;

    // `change` is the size of the block at `address`, negative for a free, or zero if no block is known.
    C10_ALWAYS_INLINE void update(optap_device device, const void* address, int64_t change, int64_t bytes,
                                  int64_t reserved_bytes, const optap_label* caller = nullptr) {
        bytes_.store(bytes, relaxed);
        reserved_bytes_.store(reserved_bytes, relaxed);
        bool is_large = std::abs(change) >= large_block_bytes;
        int64_t moved = std::abs(bytes - recorded_bytes_.load(relaxed));
        bool is_news = bytes > peak_bytes_.load(relaxed) || moved >= std::max(large_block_bytes, bytes / 256);
        if (is_large || is_news) record(device, is_large ? address : nullptr, change, is_news, bytes, reserved_bytes, caller);
    }

    // For an allocator that reports its blocks without its totals.
    void note_block(optap_device device, const void* address, int64_t change, const optap_label* caller) {
        if (std::abs(change) >= large_block_bytes) record(device, address, change, false, 0, 0, caller);
    }

    // For what has moved too little to be recorded so far.
    void record_level(optap_device device) {
        int64_t bytes = bytes_.load(relaxed), reserved_bytes = reserved_bytes_.load(relaxed);
        if (bytes != recorded_bytes_.load(relaxed) || (bytes && reserved_bytes != recorded_reserved_bytes_.load(relaxed)))
            record(device, nullptr, 0, true, bytes, reserved_bytes, nullptr);
    }

    void record_holders(optap_device device, optap_moment moment) {
        if (peak_bytes_.load(relaxed)) record_holders(device, moment, optap_now(), bytes_.load(relaxed));
    }

    // `change` is the size that was asked for.
    void record_failure(optap_device device, int64_t change, int64_t bytes, int64_t reserved_bytes) {
        if (!optap_recording() && !levels_only) return;
        optap_origin origin = optap_current_origin(nullptr);
        optap_text caller = Callers::text_of(Callers::find());
        optap_failure_record failure{origin.op, optap_now(), change, bytes, reserved_bytes, origin.stack, caller, device};
        optap_record_failure(&failure);
        record_holders(device, OPTAP_MOMENT_FAILURE, failure.start_ns, bytes);
    }

    void reset() {
        bytes_ = reserved_bytes_ = recorded_bytes_ = recorded_reserved_bytes_ = peak_bytes_ = risen_to_bytes_ = 0;
        holders.reset();
    }

  private:
    static constexpr auto relaxed = std::memory_order_relaxed;

    void record_holders(optap_device device, optap_moment moment, int64_t now_ns, int64_t bytes) {
        if (!levels_only) holders.record({now_ns, {}, 0, device, static_cast<uint8_t>(moment)}, bytes);
    }

    C10_NOINLINE void record(optap_device device, const void* block, int64_t change, bool with_level, int64_t bytes,
                             int64_t reserved_bytes, const optap_label* caller) {
        if (!optap_recording() && !(levels_only && bytes > peak_bytes_.load(relaxed))) return;
        optap_memory_record record{};
        record.op = optap_current_origin(nullptr).op;
        record.start_ns = optap_now();
        record.allocator = optap_intern("pytorch", 7);
        record.device = device;
        if (bytes && bytes == change && !peak_bytes_.load(relaxed)) {  // or this block would seem to be from before
            optap_memory_record empty = record;
            empty.start_ns--;
            empty.event = OPTAP_MEMORY_EVENT_SAMPLE;
            empty.reserved_bytes = -1;
            optap_record_memory(&empty);
        }
        if (block) {
            record.event = change > 0 ? OPTAP_MEMORY_EVENT_ALLOC : OPTAP_MEMORY_EVENT_FREE;
            record.address = reinterpret_cast<uintptr_t>(block);
            record.bytes = std::abs(change);
            record.caller = Callers::text_of(caller);
            optap_record_memory(&record);
            record.caller = 0;
        }
        if (!with_level) return;
        record.event = OPTAP_MEMORY_EVENT_SAMPLE;
        record.bytes = bytes;
        record.reserved_bytes = reserved_bytes;
        optap_record_memory(&record);
        recorded_bytes_.store(bytes, relaxed);
        recorded_reserved_bytes_.store(reserved_bytes, relaxed);
        for (int64_t peak = peak_bytes_.load(relaxed); peak < bytes && !peak_bytes_.compare_exchange_weak(peak, bytes);)
            continue;
        // Before the block is written to, which is when the kernel kills a process for want of memory.
        if (int64_t risen_to = risen_to_bytes_.load(relaxed); bytes >= risen_to + std::max<int64_t>(risen_to / 16, 1 << 20)) {
            risen_to_bytes_.store(bytes, relaxed);
            record_holders(device, OPTAP_MOMENT_RISE, record.start_ns, bytes);
        }
    }

    std::atomic<int64_t> bytes_, reserved_bytes_, recorded_bytes_, recorded_reserved_bytes_, peak_bytes_, risen_to_bytes_;
};

}  // namespace optap
