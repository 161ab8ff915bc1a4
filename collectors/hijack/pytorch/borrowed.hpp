// Tensors over memory that PyTorch did not allocate: those of from_numpy, frombuffer and from_dlpack.
// Each has a function that gives the memory back, and that is where its end is seen.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Allocator.h>

#include <cstring>
#include <functional>

// As plain functions, which a hook can stand in for.
at::Tensor optap_make_tensor(at::TensorMaker*) __asm__("_ZN2at11TensorMaker11make_tensorEv");
at::Tensor optap_lift_fresh(const at::Tensor&) __asm__("_ZN2at6native10lift_freshERKNS_6TensorE");

namespace optap {

using GiveBack = std::function<void(void*)>;

// Null unless the tensor borrows memory on the host.
inline GiveBack* give_back_of(const c10::TensorImpl& tensor) {
    using Context = c10::InefficientStdFunctionContext;
    static const c10::DeleterFnPtr calls_function = Context::makeDataPtr(nullptr, [](void*) {}, c10::kCPU).get_deleter();
    const c10::Storage& storage = tensor.unsafe_storage();
    if (!storage || storage.device_type() != c10::kCPU) return nullptr;
    auto* context = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Context>(calls_function);
    return context && context->deleter_ ? &context->deleter_ : nullptr;
}

// By the function that the lambda was written in.
inline bool is_from_numpy(const GiveBack& give_back) {
    return std::strstr(give_back.target_type().name(), "5torch5utils17tensor_from_numpy");
}

}  // namespace optap
