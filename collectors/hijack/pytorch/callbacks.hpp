// Registers the probe's callbacks with PyTorch, and takes the one for ops away while the session is paused: even
// an empty callback makes every op go the dispatcher's slow way.
#pragma once

#include <ATen/record_function.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <utility>

#include "list_lock.hpp"
#include "loop.hpp"
#include "memory.hpp"
#include "optap.h"

namespace optap {

// PyTorch guards its list of global callbacks with a lock, and each thread notices a change at its next op. An op
// that is open at the change keeps the callbacks that it began with.
class Callbacks {
  public:
    // The callback for ranges stays on, since it counts the optimizer's steps.
    static void add(at::RecordFunctionCallback for_ops, at::RecordFunctionCallback for_ranges) {
        std::unordered_set<at::RecordScope> op_scopes;
        for (int scope = 0; scope < static_cast<int>(at::RecordScope::NUM_SCOPES); scope++)
            op_scopes.insert(static_cast<at::RecordScope>(scope));
        // Autograd rebuilds each scope's list twice for every node. The last three occur only in mobile tracing builds.
        for (auto scope : {at::RecordScope::USER_SCOPE, at::RecordScope::KERNEL_FUNCTION_DTYPE,
                           at::RecordScope::CUSTOM_CLASS, at::RecordScope::BUILD_FEATURE})
            op_scopes.erase(scope);
        {
            std::lock_guard hold(lock_);
            if (!list_lock_.works()) return;
            ops_ = at::addGlobalCallback(for_ops_.emplace(for_ops.scopes(op_scopes)));
            ranges_ = at::addGlobalCallback(for_ranges_.emplace(for_ranges.scopes({at::RecordScope::USER_SCOPE})));
        }
        // After the list exists, so that the exit handler runs before its destructor.
        [[maybe_unused]] static int once = std::atexit(forget) | pthread_atfork(before_fork, unlock, in_child);
        optap_follow_switch(enable_ops);
    }

    static void follow_after_fork() {
        if (optap_can_pause()) optap_follow_switch(enable_ops);
    }

    static void remove() {
        std::lock_guard hold(lock_);
        for (auto* handle : {&ops_, &ranges_}) set(*handle, std::nullopt);
        for_ops_ = for_ranges_ = std::nullopt;
        Memory::enable(optap_has_budget());
    }

    static bool sees_ranges() { return ranges_; }

    static void see_ranges() {
        if (ranges_) return;
        std::lock_guard hold(lock_);
        set(ranges_, for_ranges_);
    }

  private:
    using Callback = std::optional<at::RecordFunctionCallback>;

    static void set(std::atomic<at::CallbackHandle>& handle, const Callback& wanted) {
        if (wanted.has_value() == (handle != 0) || !list_lock_.works()) return;
        if (wanted) handle = at::addGlobalCallback(*wanted);
        else at::removeCallback(handle.exchange(0));
    }

    static void enable_ops(bool enabled) {
        std::lock_guard hold(lock_);
        if (!for_ops_) return;
        // Autograd copies the list for every node, disabled callbacks too. So under a budget it is left empty if it can be.
        if (optap_has_budget()) {
            set(ops_, enabled ? for_ops_ : std::nullopt);
            set(ranges_, enabled || Loop::needs_ranges() ? for_ranges_ : std::nullopt);
        } else if (ops_ && list_lock_.works()) {
            (enabled ? at::reenableCallback : at::disableCallback)(ops_);
        }
        Memory::enable(enabled || optap_has_budget());
    }

    static void forget() {
        std::lock_guard hold(lock_);
        ops_ = ranges_ = 0;
        for_ops_ = for_ranges_ = std::nullopt;
    }

    // With this thread's copy of the list up to date, the child's ops never want PyTorch's lock.
    static void before_fork() {
        lock_.lock();
        if (for_ops_ && list_lock_.is_known_to_work()) at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    }

    static void unlock() { lock_.unlock(); }

    static void in_child() {
        list_lock_.note_fork();
        lock_.unlock();
    }

    static inline std::mutex lock_;  // guards the rest
    static inline ListLock list_lock_;
    static inline Callback for_ops_, for_ranges_;  // while the probe is on
    static inline std::atomic<at::CallbackHandle> ops_{0}, ranges_{0};
};

}  // namespace optap
