// Keeps, for one device, the bytes that each Python line has allocated and that are still in use.
// Finding a line costs a walk up the stack, so a small block gets one only while blocks of its size are piling up.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "callers.hpp"

namespace optap {

constexpr int large_block_bits = 16;
constexpr int64_t large_block_bytes = 1 << large_block_bits;

class SpinLock {
  public:
    void lock() {
        while (locked_.exchange(true, std::memory_order_acquire)) sched_yield();
    }
    void unlock() { locked_.store(false, std::memory_order_release); }

  private:
    std::atomic<bool> locked_{false};
};

// Counts the small blocks whose sizes share a power of two. Threads may lose each other's updates, which changes only
// how long lines are looked for.
class SizeClass {
  public:
    // Returns whether this block should get a line.
    C10_ALWAYS_INLINE bool add() {
        int64_t live = get(live_) + 1, allocations = get(allocations_) + 1;
        set(live_, live);
        set(allocations_, allocations);
        if (C10_UNLIKELY(live > get(most_))) set(most_, live), set(intervals_since_high_, 0), watch();
        return allocations < get(watched_until_);
    }

    C10_ALWAYS_INLINE void remove() {
        int64_t live = get(live_) - 1;
        set(live_, live);
        if (live < get(fewest_)) set(fewest_, live);
    }

    // A floor that rises with no new high shows a leak that an earlier, higher count hides. The blocks that raised it
    // were allocated before this interval, so a high in the one before explains them too.
    void end_interval() {
        if (get(fewest_) > get(fewest_before_) && get(intervals_since_high_) >= 2) watch();
        set(intervals_since_high_, get(intervals_since_high_) + 1);
        set(fewest_before_, get(fewest_));
        set(fewest_, get(live_));
    }

    void reset() { live_ = most_ = fewest_ = fewest_before_ = intervals_since_high_ = allocations_ = watched_until_ = 0; }

  private:
    using Count = std::atomic<int64_t>;
    static int64_t get(const Count& count) { return count.load(std::memory_order_relaxed); }
    static void set(Count& count, int64_t value) { count.store(value, std::memory_order_relaxed); }

    // For as long again as the program has run, so that a leak is soon watched without a break, however rare it is.
    void watch() { set(watched_until_, get(allocations_) + std::clamp<int64_t>(get(allocations_), 64, 1 << 20)); }

    Count live_, most_, fewest_, fewest_before_, allocations_, watched_until_, intervals_since_high_;
};

// What a block's free must give back to Holders.
struct Claim {
    int64_t bytes : 48;
    uint64_t holder : 16;  // from 1; zero if the block has no line
};

class Holders {
  public:
    // `bytes` is above zero. Sets `caller` if the block gets a line.
    C10_ALWAYS_INLINE Claim add(int64_t bytes, const optap_label*& caller) {
        if (bytes < large_block_bytes && C10_LIKELY(!class_of(bytes).add())) return {bytes, 0};
        return {bytes, hold(bytes, caller = Callers::find())};
    }

    C10_ALWAYS_INLINE void remove(Claim claim) {
        if (claim.bytes < large_block_bytes) class_of(claim.bytes).remove();
        if (C10_UNLIKELY(claim.holder)) release(claim);
    }

    // A row for each line, and one for what they leave of `bytes`. The record gives their time, device and moment.
    C10_NOINLINE void record(optap_holding_record record, int64_t bytes) {
        for (SizeClass& sizes : classes_) sizes.end_interval();
        std::lock_guard hold(lock_);
        for (size_t at = 0; table_ && at < table_->holders.size(); at++) {
            Holder& holder = table_->holders[at];
            if (!holder.blocks) continue;
            record.caller = Callers::text_of(holder.caller);
            record.held = {holder.bytes, holder.small_bytes, holder.least_bytes, holder.blocks};
            optap_record_holding(&record);
            bytes -= holder.least_bytes = holder.bytes;
        }
        record.caller = 0;
        record.held = {std::max<int64_t>(bytes, 0), -1, -1, -1};
        optap_record_holding(&record);
    }

    void reset() {
        for (SizeClass& sizes : classes_) sizes.reset();
        std::lock_guard hold(lock_);
        for (size_t at = 0; table_ && at < table_->holders.size(); at++) table_->holders[at] = {table_->holders[at].caller};
    }

    // Another thread may have been changing the table at the fork.
    void abandon() {
        table_ = nullptr;
        lock_.unlock();
    }

  private:
    static constexpr size_t most_holders = 8192;

    struct Holder {
        const optap_label* caller;
        int64_t bytes = 0, small_bytes = 0, least_bytes = 0, blocks = 0;

        void change(int64_t block_bytes, int sign) {
            bytes += sign * block_bytes;
            small_bytes += block_bytes < large_block_bytes ? sign * block_bytes : 0;
            least_bytes = std::min(least_bytes, bytes);
            blocks += sign;
        }
    };

    struct Table {
        std::vector<Holder> holders;
        ska::flat_hash_map<const optap_label*, uint16_t> numbers;
    };

    SizeClass& class_of(int64_t bytes) { return classes_[63 - __builtin_clzll(bytes)]; }

    C10_NOINLINE uint16_t hold(int64_t bytes, const optap_label* caller) try {
        if (!caller) return 0;
        std::lock_guard hold(lock_);
        if (!table_) table_ = new Table;
        auto found = table_->numbers.find(caller);
        if (found == table_->numbers.end()) {
            if (table_->holders.size() == most_holders) return 0;
            table_->holders.push_back({caller});
            found = table_->numbers.emplace(caller, table_->holders.size()).first;
        }
        table_->holders[found->second - 1].change(bytes, 1);
        return found->second;
    } catch (const std::bad_alloc&) {
        return 0;
    }

    C10_NOINLINE void release(Claim claim) {
        std::lock_guard hold(lock_);
        if (table_ && claim.holder <= table_->holders.size()) table_->holders[claim.holder - 1].change(claim.bytes, -1);
    }

    std::array<SizeClass, large_block_bits> classes_;
    SpinLock lock_;
    Table* table_ = nullptr;  // never freed, since tensors may be freed during exit
};

}  // namespace optap
