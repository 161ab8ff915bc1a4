// An op's input shapes and dtypes as one interned text. Each op only hashes them; they are spelled
// out as JSON the first time that hash is seen.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <string>

#include "optap.h"
#include "tensor_kinds.hpp"

namespace optap {

// Unlike sizes(), never calls back into Python or throws.
inline c10::IntArrayRef plain_sizes(const at::Tensor& tensor) {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    return impl->has_symbolic_sizes_strides() || impl->is_nested() ? c10::IntArrayRef() : impl->sizes_default();
}

inline std::string dtype_name(c10::ScalarType type) {
    switch (type) {
        case c10::ScalarType::Byte: return "uint8";
        case c10::ScalarType::Char: return "int8";
        case c10::ScalarType::Short: return "int16";
        case c10::ScalarType::Int: return "int32";
        case c10::ScalarType::Long: return "int64";
        case c10::ScalarType::Half: return "float16";
        case c10::ScalarType::Float: return "float32";
        case c10::ScalarType::Double: return "float64";
        case c10::ScalarType::ComplexHalf: return "complex32";
        case c10::ScalarType::ComplexFloat: return "complex64";
        case c10::ScalarType::ComplexDouble: return "complex128";
        default: break;
    }
    std::string name = c10::toString(type);
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
    return name;
}

enum class Input { Other, Scalar, ScalarList, Tensor, TensorList, MetaDevice };

inline Input classify_list(c10::ArrayRef<c10::IValue> items) {
    if (items.empty() || items[0].isScalar()) return Input::ScalarList;
    bool holds_tensor = std::any_of(items.begin(), items.end(), [](const auto& item) { return item.isTensor(); });
    return holds_tensor ? Input::TensorList : Input::Other;
}

C10_ALWAYS_INLINE Input classify(const c10::IValue& value) {
    if (value.isTensor()) return value.toTensor().defined() ? Input::Tensor : Input::Other;
    if (value.isScalar()) return Input::Scalar;
    if (value.isList()) return classify_list(value.toListRef());
    return value.isDevice() && value.toDevice().is_meta() ? Input::MetaDevice : Input::Other;
}

C10_ALWAYS_INLINE uint64_t hash_tensor(uint64_t hash, const at::Tensor& tensor) {
    c10::IntArrayRef sizes = plain_sizes(tensor);
    hash = optap_hash_step(hash, sizes.size() << 16 | static_cast<uint64_t>(tensor.scalar_type()) << 8 | 0xff);
    for (int64_t size : sizes) hash = optap_hash_step(hash, size);
    return C10_LIKELY(is_plain(tensor)) ? hash : hash_kind(hash, tensor);
}

inline uint64_t hash_shapes(c10::ArrayRef<const c10::IValue> inputs) {
    uint64_t hash = 0x696e70757473;  // apart from the hashes of plain texts
    for (const c10::IValue& value : inputs) {
        Input kind = classify(value);
        if (kind == Input::Tensor) {
            hash = hash_tensor(hash, value.toTensor());
            continue;
        }
        hash = optap_hash_step(hash, static_cast<uint64_t>(kind));
        if (kind != Input::TensorList) continue;
        for (const c10::IValue& item : value.toListRef())
            hash = classify(item) == Input::Tensor ? hash_tensor(hash, item.toTensor()) : optap_hash_step(hash, 0xfe);
    }
    return hash;
}

template <typename Items, typename Spell>
std::string json_list(const Items& items, Spell spell) {
    std::string text;
    for (const auto& item : items) text += (text.empty() ? "" : ", ") + spell(item);
    return "[" + text + "]";
}

inline std::string spell_shape(const c10::IValue& value, bool with_lists) {
    Input kind = classify(value);
    if (kind == Input::Tensor)
        return json_list(plain_sizes(value.toTensor()), [](int64_t size) { return std::to_string(size); });
    if (kind == Input::TensorList && with_lists)
        return json_list(value.toListRef(), [](const c10::IValue& item) { return spell_shape(item, false); });
    return "[]";
}

inline std::string spell_dtype(const c10::IValue& value) {
    switch (classify(value)) {
        case Input::Tensor: return spell_kind(value.toTensor(), dtype_name(value.toTensor().scalar_type()));
        case Input::MetaDevice: return "Meta";
        case Input::Scalar: return "Scalar";
        case Input::ScalarList: return "ScalarList";
        case Input::TensorList: {
            const c10::IValue* shown = nullptr;  // the first that is not plain, or else the first
            for (const c10::IValue& item : value.toListRef()) {
                if (classify(item) != Input::Tensor) continue;
                if (!shown || (is_plain(shown->toTensor()) && !is_plain(item.toTensor()))) shown = &item;
            }
            return shown ? "TensorList[" + spell_dtype(*shown) + "]" : "TensorList";
        }
        default: return "";
    }
}

inline std::string spell_value(const c10::IValue& value) {
    if (value.isBool()) return value.toBool() ? "true" : "false";
    if (value.isInt()) return std::to_string(value.toInt());
    return classify(value) == Input::ScalarList ? json_list(value.toListRef(), spell_value) : "null";
}

inline std::string spell_inputs(c10::ArrayRef<const c10::IValue> inputs, bool with_lists, bool with_values) {
    return json_list(inputs, [&](const c10::IValue& value) { return spell_shape(value, with_lists); }) + "\n" +
           json_list(inputs, [](const c10::IValue& value) { return '"' + spell_dtype(value) + '"'; }) + "\n" +
           (with_values ? json_list(inputs, spell_value) : "");
}

// Cutting the text would break its JSON, so this leaves out the lists, and then the last inputs.
inline std::string spell_inputs_within(size_t bytes, c10::ArrayRef<const c10::IValue> inputs, bool with_values) {
    std::string text = spell_inputs(inputs, true, with_values);
    for (size_t count = inputs.size(); text.size() > bytes; count /= 2)
        text = spell_inputs(inputs.slice(0, count), false, false);
    return text;
}

C10_NOINLINE inline optap_text define_inputs(uint64_t hash, c10::ArrayRef<const c10::IValue> inputs, bool with_values) {
    std::string text = spell_inputs_within(OPTAP_MAX_TEXT_BYTES, inputs, with_values);
    return optap_define_text(hash, text.data(), text.size());
}

// Strides, groups and causal masks decide what these ops cost. Other ops' values change too often to intern.
inline bool values_matter(const char* op, size_t inputs) {
    if (inputs < 5) return false;
    for (const char* at = op; *at; at++)  // strstr takes longer to set up than a name takes to read
        if ((at[0] == 'n' && at[1] == 'v') || (at[0] == 't' && at[1] == 't'))
            return std::strstr(op, "conv") || std::strstr(op, "attention");
    return false;
}

inline uint64_t hash_value(uint64_t hash, const c10::IValue& value) {
    if (value.isBool() || value.isInt()) {
        hash = optap_hash_step(hash, value.isBool() ? value.toBool() : value.toInt());
    } else if (classify(value) == Input::ScalarList) {
        for (const c10::IValue& item : value.toListRef()) hash = hash_value(hash, item);
    }
    return optap_hash_step(hash, 0xfd);
}

C10_ALWAYS_INLINE uint64_t hash_inputs(c10::ArrayRef<const c10::IValue> inputs, bool with_values) {
    uint64_t hash = hash_shapes(inputs);
    if (with_values)
        for (const c10::IValue& value : inputs) hash = hash_value(hash, value);
    return hash;
}

inline bool holds_grad_wrapper(const c10::IValue& value) {
    if (classify(value) == Input::Tensor) return is_grad_wrapper(value.toTensor());
    if (classify(value) != Input::TensorList) return false;
    auto items = value.toListRef();
    return std::any_of(items.begin(), items.end(), holds_grad_wrapper);
}

// torch.func.grad calls an op again with the unwrapped inputs after the wrapped ones, and PyTorch shows callbacks both.
// Which are the op's own depends on its schema. So no text is defined under the plain hash of inputs with a wrapper,
// and only a failed look-up has to ask.
constexpr uint64_t own_inputs_salt = 0x6f776e;

C10_NOINLINE inline bool cut_to_own_inputs(const at::RecordFunction& function, c10::ArrayRef<const c10::IValue>& inputs) {
    if (std::none_of(inputs.begin(), inputs.end(), holds_grad_wrapper)) return false;
    auto schema = function.operator_schema();
    if (schema && !schema->is_vararg() && schema->arguments().size() < inputs.size())
        inputs = inputs.slice(inputs.size() - schema->arguments().size());
    return true;
}

C10_NOINLINE inline optap_text intern_new_inputs(const at::RecordFunction& function, const char* op, uint64_t hash) {
    c10::ArrayRef<const c10::IValue> inputs = function.inputs();
    bool has_wrapper = cut_to_own_inputs(function, inputs), with_values = values_matter(op, inputs.size());
    if (has_wrapper) hash = optap_hash_step(hash_inputs(inputs, with_values), own_inputs_salt);
    optap_text text = optap_find_text(hash);
    return text ? text : define_inputs(hash, inputs, with_values);
}

C10_ALWAYS_INLINE uint64_t hash_inputs(const at::RecordFunction& function, const char* op) {
    c10::ArrayRef<const c10::IValue> inputs = function.inputs();
    return hash_inputs(inputs, values_matter(op, inputs.size()));
}

}  // namespace optap
