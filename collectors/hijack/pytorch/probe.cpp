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
#include "generated.hpp"
#include "inputs.hpp"
#include "loop.hpp"
#include "memory.hpp"
#include "optap.h"
#include "own_cost.hpp"
#include "pauses.hpp"
#include "polled_allocators.hpp"
#include "sites.hpp"

namespace {

struct Thread;

struct Op : at::ObserverContext {
    optap_scope* scope = nullptr;
    Thread* thread = nullptr;  // known for those that end where they began, which spares a look-up
    uint32_t depth = 0;
    int32_t begin_ns = 0;  // how long its first callback took, if it is timed
    bool is_async = false, is_region = false, is_collective = false;
};

// The dispatcher begins and ends an op in one call, so its thread can have a place for it. That spares a malloc.
struct AtenOp final : Op {
    struct Place {
        alignas(Op) std::byte bytes[sizeof(Op)];
        bool is_taken;
    };

    static void* operator new(size_t, Place& place) { return place.is_taken = true, &place; }
    static void operator delete(void* place) { static_cast<Place*>(place)->is_taken = false; }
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
    uint32_t depth;
    uint32_t compilations;  // that are under way
    optap::OwnCost own_cost;
    optap::Loop loop;
    optap::Pauses pauses;
    std::array<optap_text, 64> open_ops;  // their names
    std::array<AtenOp::Place, 16> places;  // by depth
};

thread_local Thread this_thread;

// Without the barrier, the compiler repeats the costly lookup at every use.
C10_ALWAYS_INLINE Thread& current_thread() {
    Thread* thread = &this_thread;
    __asm__("" : "+r"(thread));
    return *thread;
}

C10_ALWAYS_INLINE bool starts_with(std::string_view name, std::string_view prefix) {
    return name.size() >= prefix.size() && !std::memcmp(name.data(), prefix.data(), prefix.size());
}

// vLLM's and SGLang's, from which frameworks/serving.py makes steps. Those end as the next label's range begins.
bool take_turn_at_label(std::string_view name) {
    bool is_label = starts_with(name, "step[") || (starts_with(name, "execute_") && name.find("_generation_") != name.npos);
    static std::atomic<uint64_t> labels;  // as if each had another taker, so that several in a row are recorded
    if (is_label) optap_take_turn(OPTAP_TURN_SERVING, ++labels, true);
    return is_label;
}

std::unique_ptr<at::ObserverContext> begin_range(const at::RecordFunction& function) {
    std::string_view name = function.name();
    auto range = std::make_unique<Range>();
    range->optimizer_step = starts_with(name, "Optimizer.step#") && !this_thread.compilations;
    if (range->optimizer_step) this_thread.loop.enter_optimizer();
    // A collective that was issued in a window is recorded, even if it runs after it.
    bool is_collective = starts_with(name, "gloo:") || starts_with(name, "mpi:");
    if (is_collective) range->host_collective.begin(name);
    bool has_budget = optap_has_budget(), is_telling = has_budget && (is_collective || take_turn_at_label(name));
    if (is_telling) optap::Loop::note_telling_range();
    bool is_vital = is_telling || (has_budget && starts_with(name, "enumerate(DataLoader)#"));
    if (is_vital || optap_recording())
        range->scope = (is_vital ? optap_begin_vital_range : optap_begin_range)(optap_intern(name.data(), name.size()));
    return range;
}

void end_range(const at::RecordFunction&, at::ObserverContext* context) {
    if (!context) return;
    auto* range = static_cast<Range*>(context);
    optap_end(range->scope);
    range->host_collective.end();
    if (range->optimizer_step) this_thread.loop.leave_optimizer();
}

C10_ALWAYS_INLINE void begin_scope(Thread& thread, Op& op, int64_t sequence, optap_text name, optap_text inputs) {
    if (C10_UNLIKELY(op.is_async)) {
        op.scope = optap_begin_async_op(name, inputs);
        return;
    }
    bool is_in_itself = false;
    for (uint32_t at = 0; at < thread.depth; at++) is_in_itself |= thread.open_ops[at] == name;
    // For an op inside another of its name, the collector expects the sequence number taken from -3.
    sequence = std::max<int64_t>(sequence, -1);
    op.scope = optap_begin_op(name, inputs, is_in_itself ? -3 - sequence : sequence);
    if (!op.scope) return;
    if (!thread.depth) thread.pauses.begin_op(op.scope);
    if (thread.depth < thread.open_ops.size()) thread.open_ops[thread.depth++] = name;
}

// Here and below, an op whose inputs found no room is dropped and counted, rather than stored without them.
C10_ALWAYS_INLINE void begin_with_inputs(Thread& thread, Op& op, const at::RecordFunction& function, std::string_view name) {
    uint64_t hash = with_shapes ? optap::hash_inputs(function, name.data()) : 0;
    // One right after the other, so that their cache misses overlap.
    optap_text text = optap_intern(name.data(), name.size()), inputs = with_shapes ? optap_find_text(hash) : 0;
    if (C10_UNLIKELY(with_shapes && !inputs) && !(inputs = optap::intern_new_inputs(function, name.data(), hash))) text = 0;
    begin_scope(thread, op, function.seqNr(), text, inputs);
}

C10_NOINLINE void begin_with_site(Thread& thread, Op& op, const at::RecordFunction& function, std::string_view name) {
    optap::OpenSites& sites = optap::open_sites;
    optap::OpenSites::Op site = sites.describe(function, name.data(), find_site, with_shapes);
    c10::ArrayRef<const c10::IValue> values = function.inputs();
    optap_text inputs = optap::intern_inputs_and_site(name.data(), with_shapes ? &values : nullptr, site.site, &function);
    begin_scope(thread, op, function.seqNr(), inputs ? optap_intern(name.data(), name.size()) : 0, inputs);
    site.scope = op.scope;
    if (op.scope && !op.is_async) sites.enter(site);
}

C10_ALWAYS_INLINE std::unique_ptr<Op> make_op(Thread& thread, const at::RecordFunction& function, std::string_view name) {
    if (C10_LIKELY(starts_with(name, "aten::") && thread.depth < thread.places.size() && !thread.places[thread.depth].is_taken)) {
        std::unique_ptr<Op> op(new (thread.places[thread.depth]) AtenOp);
        op->thread = &thread;
        return op;
    }
    bool is_collective = starts_with(name, "c10d::");
    auto op = is_collective ? std::make_unique<CollectiveOp>() : std::make_unique<Op>();
    op->is_collective = is_collective;
    op->is_region = starts_with(name, "Torch-Compiled Region");
    op->is_async = function.isAsync();
    if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) optap::Loop::note_backward();
    return op;
}

std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& function) try {
    Thread& thread = current_thread();
    if (C10_UNLIKELY(thread.compilations)) return nullptr;
    int64_t timed_from_ns = thread.own_cost.begin_op();
    std::string_view name = function.name();
    std::unique_ptr<Op> op = make_op(thread, function, name);
    op->depth = thread.depth;
    thread.loop.note_op();
    find_site ? begin_with_site(thread, *op, function, name) : begin_with_inputs(thread, *op, function, name);
    if (C10_UNLIKELY(!op->scope && !optap_attached())) {
        optap::Callbacks::remove();  // the session is over, so give the program its full speed back
        return nullptr;
    }
    if (C10_UNLIKELY(timed_from_ns) && op->scope) op->begin_ns = optap::OwnCost::limited(optap_start_of(op->scope) - timed_from_ns);
    if (C10_UNLIKELY(op->is_collective) && op->scope) static_cast<CollectiveOp&>(*op).collective.begin(name, function.inputs());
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
    optap::Memory::record_levels(now_ns);
}

void end_op(const at::RecordFunction& function, at::ObserverContext* context) {
    if (!context) return;
    auto* op = static_cast<Op*>(context);
    int64_t timed_from_ns = C10_UNLIKELY(op->begin_ns) ? optap_now() : 0;
    if (!op->depth) optap::polled_allocators.poll_busy_devices();
    int64_t outermost_end_ns = optap_end(op->scope);
    if (!op->is_async) {
        Thread& thread = C10_LIKELY(op->thread) ? *op->thread : current_thread();
        thread.depth = outermost_end_ns ? 0 : std::min(thread.depth, op->depth);
        if (outermost_end_ns) thread.pauses.end_op(outermost_end_ns);
    }
    if (outermost_end_ns) sample_memory(outermost_end_ns);
    if (C10_UNLIKELY(op->is_region)) this_thread.loop.leave_region(function.name());
    if (find_site) optap::open_sites.leave(function);
    if (C10_UNLIKELY(op->is_collective)) static_cast<CollectiveOp*>(op)->collective.end();
    if (C10_UNLIKELY(timed_from_ns)) optap_note_callbacks(optap::OwnCost::limited(op->begin_ns + optap_now() - timed_from_ns));
}

// Not through a RecordFunction, which the program's own profiler would see too.
void* run_generated(void* tuple, void* arguments, void* keywords) {
    optap::GeneratedKernel kernel(tuple);
    Thread& thread = current_thread();
    if (thread.compilations || !optap_recording()) return kernel.call(arguments, keywords);
    Op op;
    op.depth = thread.depth;
    thread.loop.note_op();
    optap_text inputs = 0;
    if (find_site) {
        optap_label line{optap_hash_bytes(kernel.line(), std::strlen(kernel.line())), kernel.line()};
        optap_site site = optap::open_sites.innermost();
        if (*line.text) site.line = &line;
        inputs = optap::intern_inputs_and_site("", nullptr, site);
    }
    begin_scope(thread, op, -1, optap_intern_string(kernel.name()), inputs);
    void* result = kernel.call(arguments, keywords);
    if (int64_t outermost_end_ns = optap_end(op.scope)) thread.pauses.end_op(outermost_end_ns);
    thread.depth = std::min(thread.depth, op.depth);
    return result;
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

extern "C" OPTAP_EXPORT void optap_torch_find_callers_with(optap_caller_finder* finder) { optap::Callers::finder = finder; }

// From Python's own fork hook: most other forks only exec, and need no thread.
extern "C" OPTAP_EXPORT void optap_torch_after_fork() { optap::Callbacks::follow_after_fork(); }

extern "C" OPTAP_EXPORT void optap_torch_count_earlier(c10::TensorImpl** tensors, size_t count) {
    optap::Memory::count_earlier({tensors, count});
}

// A compilation is one op. Those that it runs, mostly on fake tensors, are not recorded.
extern "C" OPTAP_EXPORT optap_scope* optap_torch_begin_compiling(const char* name) {
    if (this_thread.compilations++ || !optap_recording()) return nullptr;
    return optap_begin_op(optap_intern_string(name), 0, -1);
}

extern "C" OPTAP_EXPORT void optap_torch_end_compiling(optap_scope* scope) {
    this_thread.compilations--;
    optap_end(scope);
}

extern "C" OPTAP_EXPORT void* optap_torch_wrap_kernel(void* tuple) { return optap::GeneratedKernel(tuple).wrap<run_generated>(); }

extern "C" OPTAP_EXPORT void optap_torch_note_loop(optap_loop_event event, uint64_t object_id) {
    this_thread.loop.note(event, object_id);
}

extern "C" OPTAP_EXPORT void optap_torch_note_batch() { this_thread.loop.note_batch(); }

extern "C" OPTAP_EXPORT void optap_torch_note_stepped(uint64_t optimizer) {
    if (!this_thread.compilations) this_thread.loop.note_stepped(optimizer);
}

extern "C" OPTAP_EXPORT void optap_torch_note_alone(bool alone) {
    optap::Loop::optimizer_is_alone = alone;
    optap::Loop::note_other_optimizers();
    optap::Callbacks::see_ranges();
}

// In place of a loader's own range, while a budget has the callback for ranges off.
extern "C" OPTAP_EXPORT optap_scope* optap_torch_begin_fetch(const char* name) {
    return optap::Callbacks::sees_ranges() ? nullptr : optap_begin_vital_range(optap_intern_string(name));
}

extern "C" OPTAP_EXPORT void optap_torch_describe_region(const char* name, uint64_t optimizer, bool ends_step) {
    optap::Loop::describe_region(name, optimizer, ends_step);
}
