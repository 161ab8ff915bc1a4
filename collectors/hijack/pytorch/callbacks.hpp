// Registers the probe's callbacks with PyTorch, and takes the one for ops away while the session is paused: even
// an empty callback makes every op go the dispatcher's slow way.
#pragma once

#include <ATen/record_function.h>
#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "list_lock.hpp"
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
            ops_ = at::addGlobalCallback(for_ops.scopes(op_scopes));
            ranges_ = at::addGlobalCallback(for_ranges.scopes({at::RecordScope::USER_SCOPE}));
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
        for (at::CallbackHandle* handle : {&ops_, &ranges_})
            if (*handle && list_lock_.works()) at::removeCallback(std::exchange(*handle, 0));
        Memory::enable(false);
    }

  private:
    static void enable_ops(bool enabled) {
        std::lock_guard hold(lock_);
        if (ops_ && list_lock_.works()) (enabled ? at::reenableCallback : at::disableCallback)(ops_);
        if (ops_) Memory::enable(enabled);
    }

    static void forget() {
        std::lock_guard hold(lock_);
        ops_ = ranges_ = 0;
    }

    // With this thread's copy of the list up to date, the child's ops never want PyTorch's lock.
    static void before_fork() {
        lock_.lock();
        if (ops_ && list_lock_.is_known_to_work()) at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    }

    static void unlock() { lock_.unlock(); }

    static void in_child() {
        list_lock_.note_fork();
        lock_.unlock();
    }

    static inline std::mutex lock_;  // guards the rest
    static inline ListLock list_lock_;
    static inline at::CallbackHandle ops_ = 0, ranges_ = 0;
};

}  // namespace optap
