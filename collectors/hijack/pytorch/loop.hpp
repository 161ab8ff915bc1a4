// Reports the events of the program's loop, with the work done between them. loop.py has the Python side.
#pragma once

#include <ATen/SequenceNumber.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "step.h"

namespace optap {

// One thread's.
class Loop {
  public:
    static inline std::atomic<bool> optimizer_is_alone;

    // Python's hook alone can count the steps of optimizers that have shown to be plain. Some ranges tell of more.
    static bool needs_ranges() { return has_telling_ranges_ || plain_steps_ < (optimizer_is_alone ? 1 : 64); }
    static void note_other_optimizers() { plain_steps_ = 0; }
    static void note_telling_range() { has_telling_ranges_ = true; }

    void note_op() { ran_ops_ = true; }

    // Not by thread, since autograd has its own.
    static void note_backward() {
        if (!ran_backward_.load(std::memory_order_relaxed)) ran_backward_ = true;
    }

    // The ops that made a batch were no use of it.
    void note_batch() {
        ran_ops_ = false;
        autograd_nodes_ = at::sequence_number::peek();
    }

    void note(optap_loop_event event, uint64_t object_id) {
        optap_loop_work work = ran_backward_.exchange(false)                    ? OPTAP_WORK_BACKWARD
                               : autograd_nodes_ != at::sequence_number::peek() ? OPTAP_WORK_FORWARD
                               : ran_ops_                                       ? OPTAP_WORK_INFERENCE
                                                                                : OPTAP_WORK_NONE;
        note_batch();
        optap_note_loop(event, object_id, work);
    }

    // A wrapping optimizer calls its inner one's step, and only the outermost counts.
    void enter_optimizer() {
        if (optimizer_depth_++) note_telling_range();
    }

    void leave_optimizer() {
        if (!optimizer_) note_telling_range();  // it has not run the hook
        plain_steps_++;
        if (--optimizer_depth_ == 0) note_stepped(optimizer_);
    }

    void note_stepped(uint64_t optimizer) {
        optimizer_ = optimizer;
        if (optimizer_depth_) return;
        note(optimizer_is_alone ? OPTAP_LOOP_STEPPED_ALONE : OPTAP_LOOP_STEPPED, std::exchange(optimizer_, 0));
    }

    // A compiled optimizer opens no range and runs no hook. What its regions do is known from when they were traced.
    // Dynamo compiles one frame at a time, so this has one caller.
    static void describe_region(const char* name, uint64_t optimizer, bool ends_step) {
        uint64_t hash = hash_of(name);
        Region* region = find_region(hash);
        if (!region && !optimizer && !ends_step) return;
        if (!region) region = &regions_[described_++ % regions_.size()];
        region->optimizer = optimizer;
        region->ends_step = ends_step;
        region->hash = hash;
    }

    void leave_region(const char* name) {
        const Region* region = described_ ? find_region(hash_of(name)) : nullptr;
        if (!region || optap_has_budget()) return;  // most regions are then not seen, so this one ends no known step
        if (region->optimizer) optimizer_ = region->optimizer;
        if (region->ends_step) note_stepped(optimizer_);
    }

  private:
    struct Region {
        std::atomic<uint64_t> hash, optimizer;
        std::atomic<bool> ends_step;
    };

    static uint64_t hash_of(const char* name) { return optap_hash_bytes(name, std::strlen(name)); }

    static Region* find_region(uint64_t hash) {
        for (size_t at = 0; at < described_ && at < regions_.size(); at++)
            if (regions_[at].hash == hash) return &regions_[at];
        return nullptr;
    }

    static inline std::atomic<bool> ran_backward_, has_telling_ranges_;
    static inline std::atomic<int64_t> plain_steps_;
    static inline std::array<Region, 1024> regions_;
    static inline std::atomic<size_t> described_;
    bool ran_ops_;
    int optimizer_depth_;
    uint64_t optimizer_, autograd_nodes_;
};

}  // namespace optap
