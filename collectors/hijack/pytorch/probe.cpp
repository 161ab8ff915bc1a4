// The RecordFunction callbacks. Built as one translation unit, since parsing torch's headers is most
// of the wait on first use.
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <string_view>

#include "callbacks.hpp"
#include "collectives.hpp"
#include "inputs.hpp"
#include "loop.hpp"
#include "memory.hpp"
#include "optap.h"
#include "polled_allocators.hpp"
#include "sites.hpp"

namespace {

struct Op : at::ObserverContext {
    optap_scope* scope = nullptr;
    uint32_t depth = 0;
    bool is_region = false;
};

// Kept apart so that ordinary ops stay cheap.
struct CollectiveOp : Op {
    optap::Collective collective;
};

struct Range : at::ObserverContext {
    optap_scope* scope = nullptr;
    bool optimizer_step = false;
    optap::HostCollective host_collective;
};

bool with_shapes = true;
optap_site_finder* find_site = nullptr;

struct Thread {
    std::array<optap_text, 64> open_ops;  // their names
    uint32_t depth;
    uint32_t compilations;  // that are under way
};

thread_local Thread this_thread;

// Without the barrier, the compiler repeats the costly lookup at every use.
C10_ALWAYS_INLINE Thread& current_thread() {
    Thread* thread = &this_thread;
    __asm__("" : "+r"(thread));
    return *thread;
}

bool starts_with(std::string_view name, std::string_view prefix) { return name.substr(0, prefix.size()) == prefix; }

std::unique_ptr<at::ObserverContext> begin_range(const at::RecordFunction& function) {
    std::string_view name = function.name();
    auto range = std::make_unique<Range>();
    range->optimizer_step = starts_with(name, "Optimizer.step#") && !this_thread.compilations;
    if (range->optimizer_step) optap::loop.enter_optimizer();
    // A collective that was issued in a window is recorded, even if it runs after it.
    bool is_collective = starts_with(name, "gloo:") || starts_with(name, "mpi:");
    if (is_collective) range->host_collective.begin(name);
    if (optap_recording()) range->scope = optap_begin_range(optap_intern(name.data(), name.size()));
    return range;
}

void end_range(const at::RecordFunction&, at::ObserverContext* context) {
    if (!context) return;
    auto* range = static_cast<Range*>(context);
    optap_end(range->scope);
    range->host_collective.end();
    if (range->optimizer_step) optap::loop.leave_optimizer();
}

optap_scope* begin_scope(const at::RecordFunction& function, optap_text name, optap_text inputs) {
    if (function.isAsync()) return optap_begin_async_op(name, inputs);
    Thread& thread = current_thread();
    auto open = thread.open_ops.begin(), last = open + thread.depth;
    // For an op inside another of its name, the collector expects the sequence number taken from -3.
    int64_t sequence = std::max<int64_t>(function.seqNr(), -1);
    optap_scope* scope = optap_begin_op(name, inputs, std::find(open, last, name) == last ? sequence : -3 - sequence);
    if (scope && thread.depth < thread.open_ops.size()) thread.open_ops[thread.depth++] = name;
    return scope;
}

// Here and below, an op whose inputs found no room is dropped and counted, rather than stored without them.
optap_scope* begin_with_inputs(const at::RecordFunction& function, const char* spelled, optap_text name) {
    optap_text inputs = with_shapes ? optap::intern_inputs(function, spelled) : 0;
    return begin_scope(function, with_shapes && !inputs ? 0 : name, inputs);
}

C10_NOINLINE optap_scope* begin_with_site(const at::RecordFunction& function, const char* spelled, optap_text name) {
    optap::OpenSites& sites = optap::open_sites;
    optap::OpenSites::Op op = sites.describe(function, spelled, find_site, with_shapes);
    c10::ArrayRef<const c10::IValue> values = function.inputs();
    optap_text inputs = optap::intern_inputs_and_site(spelled, with_shapes ? &values : nullptr, op.site, &function);
    op.scope = begin_scope(function, inputs ? name : 0, inputs);
    if (op.scope && !function.isAsync()) sites.enter(op);
    return op.scope;
}

std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& function) try {
    Thread& thread = current_thread();
    if (C10_UNLIKELY(thread.compilations)) return nullptr;
    const char* name = function.name();
    std::size_t length = std::strlen(name);
    optap_text text = optap_intern(name, length);
    if (C10_UNLIKELY(!text && !optap_attached())) {
        optap::Callbacks::remove();  // the session is over, so give the program its full speed back
        return nullptr;
    }
    bool is_collective = name[0] == 'c' && !std::strncmp(name, "c10d::", 6);
    auto op = C10_UNLIKELY(is_collective) ? std::make_unique<CollectiveOp>() : std::make_unique<Op>();
    op->depth = thread.depth;
    op->is_region = name[0] == 'T' && starts_with(name, "Torch-Compiled Region");
    if (!thread.depth) optap::loop.note_op();
    if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) optap::Loop::note_backward();
    op->scope = find_site ? begin_with_site(function, name, text) : begin_with_inputs(function, name, text);
    if (is_collective && op->scope) static_cast<CollectiveOp&>(*op).collective.begin({name, length}, function.inputs());
    return op;
} catch (const std::exception& error) {
    optap_count_dropped(1);
    optap_warn("the PyTorch probe could not read an op: %.200s", error.what());
    return nullptr;
}

// At most once a millisecond.
void sample_memory(int64_t now_ns) {
    static std::atomic<int64_t> next_sample_ns{0};
    int64_t due_ns = next_sample_ns.load(std::memory_order_relaxed);
    if (C10_LIKELY(now_ns < due_ns) || !next_sample_ns.compare_exchange_strong(due_ns, now_ns + 1000000)) return;
    optap::polled_allocators.poll_all_devices();
    optap::Memory::record_levels();
}

void end_op(const at::RecordFunction& function, at::ObserverContext* context) {
    if (!context) return;
    auto* op = static_cast<Op*>(context);
    if (!op->depth) optap::polled_allocators.poll_busy_devices();
    int64_t outermost_end_ns = optap_end(op->scope);
    if (!function.isAsync()) {
        Thread& thread = current_thread();
        thread.depth = outermost_end_ns ? 0 : std::min(thread.depth, op->depth);
    }
    if (outermost_end_ns) sample_memory(outermost_end_ns);
    if (C10_UNLIKELY(op->is_region)) optap::loop.leave_region(function.name());
    if (find_site) optap::open_sites.leave(function);
    if (C10_UNLIKELY(typeid(*op) != typeid(Op))) static_cast<CollectiveOp*>(op)->collective.end();
}

}  // namespace

extern "C" OPTAP_EXPORT void optap_torch_stop() { optap::Callbacks::remove(); }

extern "C" OPTAP_EXPORT void optap_torch_start(bool shapes, optap_site_finder* site_finder) {
    optap_torch_stop();
    with_shapes = shapes;
    find_site = site_finder;
    optap::Callbacks::add(at::RecordFunctionCallback(begin_op, end_op).needsInputs(shapes),
                          at::RecordFunctionCallback(begin_range, end_range));
}

// From Python's own fork hook: most other forks only exec, and need no thread.
extern "C" OPTAP_EXPORT void optap_torch_after_fork() { optap::Callbacks::follow_after_fork(); }

// A compilation is one op. Those that it runs, mostly on fake tensors, are not recorded.
extern "C" OPTAP_EXPORT optap_scope* optap_torch_begin_compiling(const char* name) {
    if (this_thread.compilations++ || !optap_recording()) return nullptr;
    return optap_begin_op(optap_intern_string(name), 0, -1);
}

extern "C" OPTAP_EXPORT void optap_torch_end_compiling(optap_scope* scope) {
    this_thread.compilations--;
    optap_end(scope);
}

extern "C" OPTAP_EXPORT void optap_torch_note_loop(optap_loop_event event, uint64_t subject) {
    optap::loop.note(event, subject);
}

extern "C" OPTAP_EXPORT void optap_torch_note_batch() { optap::loop.note_batch(); }

extern "C" OPTAP_EXPORT void optap_torch_note_stepped(uint64_t optimizer) {
    if (!this_thread.compilations) optap::loop.note_stepped(optimizer);
}

extern "C" OPTAP_EXPORT void optap_torch_note_alone(bool alone) { optap::Loop::optimizer_is_alone = alone; }

extern "C" OPTAP_EXPORT void optap_torch_describe_region(const char* name, uint64_t optimizer, bool ends_step) {
    optap::Loop::describe_region(name, optimizer, ends_step);
}
