// Runs an op of the device with the CPU's kernel, or with the meta kernel, which only works out shapes.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <unordered_map>

#include "runtime.hpp"

extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Clear();
}

namespace optap {

using Stack = torch::jit::Stack;
using Change = c10::function_ref<at::Tensor(const at::Tensor&)>;

inline c10::IValue map_tensors(const c10::IValue& value, Change change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) list.set(at, map_tensors(list.get(at), change));
    return list;
}

inline void for_each_tensor(c10::ArrayRef<c10::IValue> values, c10::function_ref<void(const at::Tensor&)> visit) {
    for (const c10::IValue& value : values) {
        if (value.isList()) for_each_tensor(value.toListRef(), visit);
        if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    }
}

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

inline bool is_placeholder(const at::Tensor& tensor) {
    Block* block = tensor.has_storage() ? Block::of(storage_of(tensor)) : nullptr;
    return block && block->is_placeholder;
}

inline void mark_placeholder(const at::Tensor& tensor) {
    if (Block* block = Block::of(storage_of(tensor))) block->is_placeholder = true;
}

inline bool is_inexact(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

// Even with --no-compute. Masks, indices, counters and scales steer a program, and so decide which kernels it launches.
inline bool has_data(const at::Tensor& tensor) { return settings.computes || tensor.numel() <= (is_inexact(tensor) ? 64 : 1 << 24); }

inline at::Tensor view_of(c10::Storage storage, const at::Tensor& like) {
    c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, storage.device()));
    auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    view._set_conj(like.is_conj());
    view._set_neg(like.is_neg());
    return view;
}

// The device's tensors as tensors of the CPU, in the same memory, or of the meta device. And the way back.
class StandIns {
  public:
    StandIns(c10::Device kind, c10::DeviceIndex index) : kind_(kind), device_(c10::kCUDA, index) {}

    at::Tensor of(const at::Tensor& tensor) {
        if (!tensor.is_cuda() && (kind_.is_cpu() || !tensor.dim())) return tensor;
        at::Tensor& stand_in = stand_ins_[tensor.unsafeGetTensorImpl()];
        if (stand_in.defined()) return stand_in;
        c10::Storage& storage = storages_[storage_of(tensor)];
        if (!storage) {
            c10::DataPtr data(kind_.is_cpu() ? storage_of(tensor)->_mutable_data_ptr_no_checks().get() : nullptr, kind_);
            storage = c10::Storage({}, tensor.storage().nbytes(), std::move(data), c10::GetAllocator(kind_.type()), true);
            real_storages_[storage.unsafeGetStorageImpl()] = {storage, tensor.storage()};
        }
        stand_in = view_of(storage, tensor);
        originals_[stand_in.unsafeGetTensorImpl()] = tensor;
        return stand_in;
    }

    Stack call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
        Stack stack;
        for (const c10::IValue& value : arguments)
            stack.push_back(value.isDevice() ? kind_ : map_tensors(value, [&](const at::Tensor& tensor) { return of(tensor); }));
        op.callBoxed(stack);
        return stack;
    }

    // For an argument that the op may have resized.
    void update(const at::Tensor& tensor) {
        if (!tensor.is_cuda()) return;
        at::Tensor stand_in = of(tensor);
        if (stand_in.storage().nbytes() > tensor.storage().nbytes()) {
            tensor.storage().set_data_ptr_noswap(take_memory(stand_in.storage()));
            tensor.storage().set_nbytes(stand_in.storage().nbytes());
        }
        if (tensor.sizes() != stand_in.sizes() || tensor.strides() != stand_in.strides())
            tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides(), stand_in.storage_offset());
    }

    at::Tensor on_device(const at::Tensor& result) {
        if (auto found = originals_.find(result.unsafeGetTensorImpl()); found != originals_.end()) return found->second;
        auto& [held, storage] = real_storages_[storage_of(result)];
        if (!storage) {
            held = result.storage();
            storage = c10::Storage({}, held.nbytes(), take_memory(held), device_allocator, true);
        }
        return view_of(storage, result);
    }

  private:
    c10::DataPtr take_memory(const c10::Storage& storage) const {
        size_t bytes = storage.nbytes();
        if (storage.device().is_meta()) return Block::make(zeros(bytes), bytes, device_);
        auto keep = [storage](void*) {};
        return Block::make(c10::InefficientStdFunctionContext::makeDataPtr(storage.mutable_data(), keep, c10::kCPU), bytes, device_);
    }

    c10::Device kind_, device_;
    std::unordered_map<void*, at::Tensor> stand_ins_, originals_;
    std::unordered_map<void*, c10::Storage> storages_;
    std::unordered_map<void*, std::pair<c10::Storage, c10::Storage>> real_storages_;  // by stand-in, which is held
};

// Autograd, autocast, transforms and modes have all had their turn.
class BelowEverything {
  public:
    BelowEverything() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
    ~BelowEverything() { at::impl::PythonTorchFunctionTLS::set_disabled_state(before_); }

  private:
    at::impl::TorchFunctionDisabledState before_ = at::impl::PythonTorchFunctionTLS::get_disabled_state();
    c10::impl::ForceDispatchKeyGuard keys_{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                           c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set};
};

class Emulation {
  public:
    Emulation(const c10::OperatorHandle& op, Stack arguments, c10::DeviceIndex index)
        : op_(op), arguments_(std::move(arguments)), index_(index) {}

    Stack run() {
        BelowEverything below;
        if (settings.computes) return compute();
        bool is_small = true;
        auto look_at = [&](const at::Tensor& tensor) { is_small &= has_data(tensor); };
        for_each_tensor(arguments_, look_at);
        for_each_tensor(arguments_, [&](const at::Tensor& tensor) { from_placeholders_ |= is_placeholder(tensor); });
        StandIns shapes(c10::kMeta, index_);
        Stack results;
        try {
            results = shapes.call(op_, without_generator());
        } catch (const std::exception&) {  // if the arguments are at fault, the CPU's kernel says so too
            forget_python_error();
            warn_if_shape_is_unknown();
            from_placeholders_ |= !is_small;
            return compute();
        }
        // A mask agrees with the zeros that it is made from, so that `isfinite` holds.
        is_small |= op_.hasTag(at::Tag::pointwise) && results.size() == 1 && results[0].isTensor() && results[0].toTensor().dtype() == c10::kBool;
        for_each_tensor(results, look_at);
        if (is_small) {
            try {
                return compute();
            } catch (const std::exception&) {  // a placeholder need not be a valid index or divisor
                if (!from_placeholders_) throw;
                forget_python_error();
            }
        }
        from_placeholders_ = true;
        results = finish(shapes, results);
        // A loss of one can be divided by, and a check that all is well passes.
        bool is_all = op_.schema().name() == "aten::all" || op_.schema().name() == "aten::_is_all_true";
        for_each_tensor(results, [&](const at::Tensor& tensor) {
            if (is_all || (is_inexact(tensor) && has_data(tensor))) StandIns(c10::kCPU, index_).of(tensor).fill_(1);
        });
        return results;
    }

  private:
    static void forget_python_error() {
        int state = PyGILState_Ensure();
        PyErr_Clear();
        PyGILState_Release(state);
    }

    void warn_if_shape_is_unknown() const {
        bool any_index = false, all = true;
        for_each_tensor(arguments_, [&](const at::Tensor& tensor) {
            any_index |= is_placeholder(tensor) && !is_inexact(tensor);
            all &= is_placeholder(tensor);
        });
        if (op_.hasTag(at::Tag::dynamic_output_shape) && (any_index || all))
            optap_warn("the shape of %s's result depends on data, which --no-compute lacks: the work and memory that follow from it "
                       "are not the real ones", op_.schema().name().c_str());
    }

    Stack without_generator() const {
        Stack arguments = arguments_;
        for (c10::IValue& value : arguments)
            if (value.isGenerator()) value = c10::IValue();
        return arguments;
    }

    Stack compute() {
        StandIns host(c10::kCPU, index_);
        if (!op_.hasTag(at::Tag::nondeterministic_seeded)) return finish(host, host.call(op_, arguments_));
        at::Generator own = default_generators[index_], cpu = at::detail::getDefaultCPUGenerator();
        for (const c10::IValue& value : arguments_)
            if (value.isGenerator()) own = value.toGenerator();
        TORCH_CHECK(own.device().is_cuda(), "Expected a 'cuda' device type for generator but found '", own.device().type(), "'");
        // Not every op takes a generator, so the CPU's own is borrowed.
        auto restore = c10::make_scope_exit([&cpu, state = cpu.get_state()] { cpu.set_state(state); });
        cpu.set_current_seed(own.get<Generator>()->next_seed());
        return finish(host, host.call(op_, without_generator()));
    }

    Stack finish(StandIns& stand_ins, Stack results) const {
        for (size_t at = 0; at < arguments_.size(); at++) {
            const c10::AliasInfo* alias = op_.schema().arguments()[at].alias_info();
            if (!alias || !alias->isWrite()) continue;
            for_each_tensor(arguments_[at], [&](const at::Tensor& tensor) {
                stand_ins.update(tensor);
                if (from_placeholders_) mark_placeholder(tensor);
            });
        }
        for (c10::IValue& result : results) result = map_tensors(result, [&](const at::Tensor& tensor) { return stand_ins.on_device(tensor); });
        if (from_placeholders_) for_each_tensor(results, mark_placeholder);
        return results;
    }

    const c10::OperatorHandle& op_;
    Stack arguments_;
    c10::DeviceIndex index_;
    bool from_placeholders_ = false;
};

}  // namespace optap
