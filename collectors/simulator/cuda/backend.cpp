// The kernels of the simulated device, under PyTorch's own CUDA dispatch key. kernels.py says which op gets which.
#define AT_PER_OPERATOR_HEADERS
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/string_view.h>

#include "emulation.hpp"

namespace optap {
namespace {

using Op = const c10::OperatorHandle&;

Stack pop_arguments(Op op, Stack* stack) { return torch::jit::pop(*stack, op.schema().arguments().size()); }

c10::DeviceIndex device_of(c10::ArrayRef<c10::IValue> arguments) {
    std::optional<c10::Device> found;
    for_each_tensor(arguments, [&](const at::Tensor& tensor) { found = !found && tensor.is_cuda() ? tensor.device() : found; });
    for (const c10::IValue& value : arguments)
        if (value.isDevice() && value.toDevice().is_cuda()) found = value.toDevice();
    return index_of(found.value_or(c10::kCUDA));
}

bool may_use_tf32(std::string_view op) {
    bool is_convolution = op.find("convolution") != op.npos;
    if (!is_convolution && op.find("mm") == op.npos && op != "aten::_addmm_activation") return false;
    auto kind = is_convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
    return at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32;
}

// Most ops refuse this on a GPU, and a script that passes here should not fail there.
void refuse_other_devices(Op op, const Stack& arguments, c10::DeviceIndex index) {
    const std::string& name = op.schema().name();
    bool is_strict = op.hasTag(at::Tag::pointwise) || c10::ends_with(name, "mm") || name == "aten::cat";
    is_strict |= c10::ends_with(name, "_loss") && name != "aten::_ctc_loss";
    for (const char* start : {"aten::convolution", "aten::index_select", "aten::gather", "aten::scatter", "aten::nll_loss", "aten::native_",
                              "aten::binary_cross_entropy", "aten::_scaled_dot_product", "aten::dot"})
        is_strict |= c10::starts_with(name, start);
    size_t count = is_strict ? arguments.size() : name == "aten::index";  // only its indices may be on the host
    for_each_tensor(c10::ArrayRef(arguments).slice(0, count), [&](const at::Tensor& tensor) {
        TORCH_CHECK(!tensor.dim() || !tensor.numel() || tensor.device() == c10::Device(c10::kCUDA, index),
                    "Expected all tensors to be on the same device, but ", name, " found cuda:", int{index}, " and ", tensor.device());
    });
}

// As cuDNN does, and the meta kernels do not. Otherwise the ops that follow would copy what a GPU does not.
void keep_channels_last(c10::ArrayRef<c10::IValue> arguments, const Stack& results) {
    for_each_tensor(arguments, [&](const at::Tensor& given) {
        c10::MemoryFormat format = given.suggest_memory_format();
        for_each_tensor(results, [&](const at::Tensor& result) {
            if (format != c10::MemoryFormat::Contiguous && result.dim() == given.dim() && is_placeholder(result))
                result.unsafeGetTensorImpl()->empty_tensor_restride(format);
        });
    });
}

// Only CUDA's softmax goes between halves and floats in one kernel.
Stack emulate(Op op, Stack arguments, c10::DeviceIndex index) {
    const std::string& name = op.schema().name();
    bool widens = (name == "aten::_softmax" || name == "aten::_log_softmax") && arguments[2].toBool();
    bool narrows = c10::ends_with(name, "_softmax_backward_data") && arguments[3].isInt() &&
                   arguments[3].toScalarType() != arguments[0].toTensor().scalar_type();
    if (!widens && !narrows) return Emulation(op, std::move(arguments), index).run();
    bool was_fusing = std::exchange(this_thread.is_fusing, true);
    auto restore = c10::make_scope_exit([&] { this_thread.is_fusing = was_fusing; });
    BelowEverything below;
    arguments[0] = arguments[0].toTensor().to(c10::kFloat);
    arguments[2 + narrows] = narrows ? c10::IValue(c10::kFloat) : c10::IValue(false);
    at::Tensor result = Emulation(op, std::move(arguments), index).run()[0].toTensor().to(narrows ? c10::kHalf : c10::kFloat);
    if (!was_fusing) Block::of(storage_of(result))->count();
    return {result};
}

void launch(Op op, Stack* stack) {
    optap_text inputs = optap_current_inputs();
    Stack arguments = pop_arguments(op, stack);
    c10::DeviceIndex index = device_of(arguments);
    const std::string& name = op.schema().name();
    refuse_other_devices(op, arguments, index);
    {
        Call call("cudaLaunchKernel");
        bool is_float = false, has_work = false, has_tensors = false;
        auto look_at = [&](const at::Tensor& tensor) { has_tensors = true, has_work |= tensor.numel() > 0; };
        for_each_tensor(arguments, [&](const at::Tensor& tensor) { is_float |= tensor.scalar_type() == c10::kFloat; });
        Stack results = emulate(op, arguments, index);
        if (!settings.computes && c10::starts_with(name, "aten::convolution")) keep_channels_last(arguments, results);
        for_each_tensor(arguments, look_at), for_each_tensor(results, look_at);
        stack->insert(stack->end(), results.begin(), results.end());
        if (has_work || !has_tensors) call.launch(index, (is_float && may_use_tf32(name) ? name + " tf32" : name).c_str(), inputs);
    }
    // The host has to learn a size or a value. Indexing needs that only for a mask.
    bool waits = op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
    if (name == "aten::index" || name == "aten::_index_put_impl_") {
        waits = false;
        for_each_tensor(arguments[1], [&](const at::Tensor& tensor) { waits |= tensor.scalar_type() == c10::kBool; });
    }
    if (waits) synchronize(current_queue(index));
}

// The CPU's kernels for these touch no data, and allocate with the storage's own allocator.
void change_layout(Op op, Stack* stack) {
    c10::DeviceGuard guard({c10::kCUDA, device_of(torch::jit::last(*stack, op.schema().arguments().size()))});
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void allocate(Op op, Stack* stack) {
    Stack arguments = pop_arguments(op, stack);
    c10::DeviceGuard guard({c10::kCUDA, device_of(arguments)});
    bool has_strides = op.schema().name() == "aten::empty_strided";
    c10::ScalarType dtype = c10::dtype_or_default(arguments[1 + has_strides].toOptional<c10::ScalarType>());
    c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
    at::DimVector sizes = arguments[0].toDimVector();
    stack->emplace_back(has_strides ? at::detail::empty_strided_generic(sizes, arguments[1].toDimVector(), device_allocator, keys, dtype)
                                    : at::detail::empty_generic(sizes, device_allocator, keys, dtype, arguments[5].toOptional<c10::MemoryFormat>()));
}

void ignore(Op op, Stack* stack) { pop_arguments(op, stack); }

void note_read(const at::Tensor& tensor) {
    if (!settings.computes && (is_inexact(tensor) || is_placeholder(tensor)))
        optap_warn("with --no-compute, the values that the program reads from the device, such as its loss, are placeholders");
}

void move_data(const at::Tensor& to, const at::Tensor& from) {
    BelowEverything below;
    bool is_skipped = !has_data(to) && (to.is_cuda() || to.nbytes() >= large_bytes);
    StandIns host(c10::kCPU, 0);
    if (!is_skipped) host.of(to).copy_(host.of(from));
    if (is_skipped && to.is_cpu() && to.nbytes() == to.storage().nbytes()) make_placeholder(storage_of(to));
    if (is_skipped || is_placeholder(from)) mark_placeholder(to);
}

void copy(Op op, Stack* stack) {
    optap_text inputs = optap_current_inputs();
    Stack arguments = pop_arguments(op, stack);
    const at::Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    stack->emplace_back(to);
    TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
    TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "a tensor of size ", from.sizes(), " cannot be copied to one of size ", to.sizes());
    if (!to.numel() || to.is_same(from)) return;
    c10::DeviceIndex index = device_of(arguments);
    bool is_bytewise = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                       ((to.is_contiguous() && from.is_contiguous()) || (to.strides() == from.strides() && to.is_non_overlapping_and_dense()));
    bool is_kernel = to.device() == from.device() && !is_bytewise, has_host = to.is_cpu() || from.is_cpu();
    {
        Call call(is_kernel ? "cudaLaunchKernel" : "cudaMemcpyAsync");
        move_data(to, from);
        if (is_kernel) {
            call.launch(index, "aten::copy_", inputs);
        } else if (has_host) {
            bool is_pinned = PinnedAllocator::holds((to.is_cpu() ? to : from).const_data_ptr());
            call.transfer(index, to.is_cpu() ? OPTAP_DIRECTION_DEVICE_TO_HOST : OPTAP_DIRECTION_HOST_TO_DEVICE, to.nbytes(),
                          is_pinned ? OPTAP_HOST_MEMORY_PINNED : OPTAP_HOST_MEMORY_PAGEABLE);
        } else {
            call.transfer(index, to.device() == from.device() ? OPTAP_DIRECTION_DEVICE_TO_DEVICE : OPTAP_DIRECTION_PEER_TO_PEER, to.nbytes(),
                          OPTAP_HOST_MEMORY_UNKNOWN);
        }
    }
    if (to.is_cpu()) note_read(from);
    if (has_host && !arguments[2].toBool()) synchronize(current_queue(index));
}

void read_value(Op op, Stack* stack) {
    at::Tensor tensor = pop_arguments(op, stack)[0].toTensor();
    c10::DeviceIndex index = tensor.device().index();
    {
        Call call("cudaMemcpyAsync");
        BelowEverything below;
        stack->push_back(StandIns(c10::kCPU, index).call(op, {tensor})[0]);
        call.transfer(index, OPTAP_DIRECTION_DEVICE_TO_HOST, tensor.element_size(), OPTAP_HOST_MEMORY_PINNED);
    }
    note_read(tensor);
    synchronize(current_queue(index));
}

// In place of a CPU kernel that writes its first argument: initializing or converting a placeholder takes no memory.
struct SparePlaceholders final : c10::OperatorKernel {
    explicit SparePlaceholders(Op op) : usual(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {}

    void operator()(Op op, c10::DispatchKeySet keys, Stack* stack) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        at::Tensor to = arguments[0].toTensor();
        bool is_copy = op.schema().name() == "aten::copy_";
        if (is_copy && is_placeholder(arguments[1].toTensor()) && to.has_storage() && to.nbytes() == to.storage().nbytes() && to.nbytes() >= large_bytes)
            make_placeholder(storage_of(to));
        if (!is_placeholder(to)) return usual.callBoxed(op, keys, stack);
        pop_arguments(op, stack);
        stack->emplace_back(to);
    }

    c10::SafeKernelFunction usual;
};

c10::KernelFunction kernel_named(std::string_view kind, Op op) {
    using c10::KernelFunction;
    if (kind == "change_layout") return KernelFunction::makeFromBoxedFunction<change_layout>();
    if (kind == "allocate") return KernelFunction::makeFromBoxedFunction<allocate>();
    if (kind == "ignore") return KernelFunction::makeFromBoxedFunction<ignore>();
    if (kind == "copy") return KernelFunction::makeFromBoxedFunction<copy>();
    if (kind == "read_value") return KernelFunction::makeFromBoxedFunction<read_value>();
    if (kind == "spare_placeholders") return KernelFunction::makeFromBoxedFunctor(std::make_unique<SparePlaceholders>(op));
    return KernelFunction::makeFromBoxedFunction<launch>();
}

struct NoWarnings final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

OPTAP_EXPORT void optap_cuda_install(const char* name, const char* vendor, const char* target, int cores, int memory_gib, int devices, bool computes) {
    settings = {name, vendor, target, cores, std::min(devices, most_devices), int64_t{memory_gib} << 30, computes};
    install_allocators();
    install_runtime();
    // For other libraries' ops, which then need a kernel for the CPU.
    new auto(c10::Dispatcher::singleton().registerFallback(c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<launch>(), "optap"));
}

// An op that this release of PyTorch lacks is passed over.
OPTAP_EXPORT void optap_cuda_register(const char* name, const char* overload, const char* kind) {
    auto op = c10::Dispatcher::singleton().findSchema({name, overload});
    if (!op) return;
    NoWarnings about_overriding;
    c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
    auto key = std::string_view(kind) == "spare_placeholders" ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
    new auto(c10::Dispatcher::singleton().registerImpl(op->operator_name(), key, kernel_named(kind, *op), {}, nullptr, "optap"));
}

// The generator that ops use unless they are given one.
OPTAP_EXPORT void optap_cuda_adopt_generator(int index, c10::GeneratorImpl* generator) {
    default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// For a kernel that Python emulates with several ops.
OPTAP_EXPORT Call* optap_cuda_begin(const char* name) {
    this_thread.is_fusing = true;
    return new Call(name);
}

OPTAP_EXPORT void optap_cuda_launch(Call* call, const char* name, const char* work, bool is_collective) {
    call->launch(this_thread.device, name, optap_intern_string(work), is_collective);
}

OPTAP_EXPORT void optap_cuda_end(Call* call) {
    delete call;
    this_thread.is_fusing &= this_thread.open_calls > 0;
}

OPTAP_EXPORT void optap_cuda_count(c10::StorageImpl* storage) {
    if (Block* block = Block::of(storage)) block->count();
}

OPTAP_EXPORT bool optap_cuda_is_placeholder(c10::StorageImpl* storage) { return Block::of(storage) && Block::of(storage)->is_placeholder; }

OPTAP_EXPORT void optap_cuda_make_placeholder(c10::StorageImpl* storage) { make_placeholder(storage); }

OPTAP_EXPORT void optap_cuda_resize(c10::StorageImpl* storage, size_t bytes) {
    c10::DeviceGuard guard(storage->device());
    c10::DataPtr memory = device_allocator->allocate(bytes);
    bool was_placeholder = optap_cuda_is_placeholder(storage);
    if (size_t kept = std::min(bytes, storage->nbytes()); kept && !was_placeholder) std::memcpy(memory.get(), storage->data(), kept);
    storage->set_data_ptr_noswap(std::move(memory));
    storage->set_nbytes(bytes);
    Block::of(storage)->is_placeholder = was_placeholder;
}
}

}  // namespace optap
