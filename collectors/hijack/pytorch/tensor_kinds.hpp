// Tensors whose shape does not tell the work done on them. Their dtype is spelled inside their kind: Meta[float32].
#pragma once

// The sparse headers would otherwise bring in every operator, which takes seconds to parse.
#define AT_PER_OPERATOR_HEADERS
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>

#include <string>

#include "optap.h"

namespace optap {

// Functionality keys only: backends' bits are shared by every kind.
constexpr c10::DispatchKeySet batched_keys{c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched};
constexpr c10::DispatchKeySet wrapped_keys{c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::Python};
constexpr c10::DispatchKeySet dense_keys{c10::DispatchKey::Dense, c10::DispatchKey::Quantized,
                                         c10::DispatchKey::MkldnnCPU};
constexpr c10::DispatchKeySet meta_keys{c10::BackendComponent::MetaBit};

inline bool has_any(const at::Tensor& tensor, c10::DispatchKeySet keys) {
    return tensor.key_set().raw_repr() & keys.raw_repr();
}

inline bool is_plain(const at::Tensor& tensor) {
    return has_any(tensor, dense_keys) && !has_any(tensor, batched_keys | wrapped_keys | meta_keys);
}

inline bool is_grad_wrapper(const at::Tensor& tensor) {
    return has_any(tensor, c10::DispatchKeySet(c10::DispatchKey::FuncTorchGradWrapper));
}

struct TensorKind {
    const char* name;  // null for one that needs no mention
    int64_t stored_values = -1;
};

inline TensorKind kind_of(const at::Tensor& tensor) {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (has_any(tensor, meta_keys)) return {"Meta"};
    if (impl->is_nested()) return {"Nested"};
    // A fake tensor claims a real device.
    if (impl->unsafe_storage() && impl->unsafe_storage().device_type() == c10::DeviceType::Meta) return {"Meta"};
    if (has_any(tensor, batched_keys)) return {"Batched"};
    if (has_any(tensor, wrapped_keys)) return {"Wrapped"};
    auto sparse = [](const at::Tensor& values) {
        return TensorKind{"Sparse", values.defined() && is_plain(values) ? values.numel() : -1};
    };
    if (auto* coordinates = dynamic_cast<const at::SparseTensorImpl*>(impl)) return sparse(coordinates->values());
    if (auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) return sparse(compressed->values());
    return {nullptr};
}

C10_NOINLINE inline uint64_t hash_kind(uint64_t hash, const at::Tensor& tensor) {
    TensorKind kind = kind_of(tensor);
    hash = optap_hash_step(hash, is_grad_wrapper(tensor));
    return optap_hash_step(optap_hash_step(hash, kind.name ? kind.name[0] : 0), kind.stored_values);
}

inline std::string spell_kind(const at::Tensor& tensor, const std::string& dtype) {
    TensorKind kind = kind_of(tensor);
    if (!kind.name) return dtype;
    return kind.name + ("[" + dtype) + (kind.stored_values < 0 ? "" : ", " + std::to_string(kind.stored_values)) + "]";
}

}  // namespace optap
