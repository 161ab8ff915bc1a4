// Records the tensor memory in use on one device: every new peak, the level when it has moved, and large blocks.
// A record for every block would double the cost of small ops.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "optap.h"

namespace optap {

constexpr int64_t large_block_bytes = 64 << 10;

class Pool {
  public:
    // `change` is the size of the block at `address`, negative for a free, or zero if no block is known.
    C10_ALWAYS_INLINE void update(optap_device device, const void* address, int64_t change, int64_t bytes,
                                  int64_t reserved_bytes) {
        bytes_.store(bytes, relaxed);
        reserved_bytes_.store(reserved_bytes, relaxed);
        bool is_large = std::abs(change) >= large_block_bytes;
        int64_t moved = std::abs(bytes - recorded_bytes_.load(relaxed));
        bool is_news = bytes > peak_bytes_.load(relaxed) || moved >= std::max(large_block_bytes, bytes / 256);
        if (is_large || is_news) record(device, is_large ? address : nullptr, change, is_news, bytes, reserved_bytes);
    }

    // For what has moved too little to be recorded so far.
    void record_level(optap_device device) {
        int64_t bytes = bytes_.load(relaxed), reserved_bytes = reserved_bytes_.load(relaxed);
        if (bytes != recorded_bytes_.load(relaxed) || (bytes && reserved_bytes != recorded_reserved_bytes_.load(relaxed)))
            record(device, nullptr, 0, true, bytes, reserved_bytes);
    }

    void reset() { bytes_ = reserved_bytes_ = recorded_bytes_ = recorded_reserved_bytes_ = peak_bytes_ = 0; }

  private:
    static constexpr auto relaxed = std::memory_order_relaxed;

    C10_NOINLINE void record(optap_device device, const void* block, int64_t change, bool with_level, int64_t bytes,
                             int64_t reserved_bytes) {
        if (!optap_recording()) return;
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
            optap_record_memory(&record);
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
    }

    std::atomic<int64_t> bytes_, reserved_bytes_, recorded_bytes_, recorded_reserved_bytes_, peak_bytes_;
};

}  // namespace optap
