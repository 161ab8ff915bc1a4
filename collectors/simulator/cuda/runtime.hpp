// What PyTorch asks of a device besides kernels: a current device and stream, events, and random number generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocators.hpp"

namespace optap {

struct Event {
    optap_queue_record queue;
    uint64_t call;
    int64_t program_ns;  // the host's time, less the emulation's
};

// All work is done by the time its launch returns, so a wait only has to be recorded.
struct Guard final : c10::impl::DeviceGuardImplInterface {
    using Device = c10::Device;
    using Stream = c10::Stream;

    static Stream stream_of(Device device, int64_t id) { return Stream(Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id); }

    c10::DeviceType type() const override { return c10::kCUDA; }
    c10::DeviceIndex deviceCount() const noexcept override { return settings.devices; }
    Device getDevice() const override { return {c10::kCUDA, this_thread.device}; }
    void setDevice(Device device) const override { this_thread.device = index_of(device); }
    void uncheckedSetDevice(Device device) const noexcept override { this_thread.device = std::max<c10::DeviceIndex>(0, device.index()); }
    Device exchangeDevice(Device device) const override { return {c10::kCUDA, std::exchange(this_thread.device, index_of(device))}; }

    Stream getStream(Device device) const override { return stream_of(device, this_thread.streams[index_of(device)]); }
    Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }
    Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

    Stream getNewStream(Device device, int) const override {
        static std::atomic<int64_t> made;
        return stream_of(device, 1 + made++ % 64);  // PyTorch too hands them out in turn from a pool
    }

    Stream exchangeStream(Stream stream) const override {
        return stream_of(stream.device(), std::exchange(this_thread.streams[stream.device_index()], stream.id()));
    }

    bool queryStream(const Stream&) const override { return true; }
    bool queryEvent(void*) const override { return true; }
    void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
    void synchronizeStream(const Stream& stream) const override { synchronize(queue_of(stream.device_index(), stream.id())); }

    void synchronizeDevice(c10::DeviceIndex index) const override {
        Call("cudaDeviceSynchronize").wait(OPTAP_SYNC_KIND_DEVICE, queue_of(index_of({c10::kCUDA, index}), -1));
    }

    void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
        if (!*event) *event = new Event;
        *static_cast<Event*>(*event) = {queue_of(stream.device_index(), stream.id()), Call("cudaEventRecord").id(), optap_now() - emulation_ns};
    }

    void block(void* handle, const Stream& stream) const override {
        optap_queue_record waiting = queue_of(stream.device_index(), stream.id());
        if (auto* event = static_cast<Event*>(handle))
            Call("cudaStreamWaitEvent").wait(OPTAP_SYNC_KIND_STREAM_WAIT, event->queue, event->call, &waiting);
    }

    void synchronizeEvent(void* handle) const override {
        if (auto* event = static_cast<Event*>(handle)) Call("cudaEventSynchronize").wait(OPTAP_SYNC_KIND_EVENT, event->queue, event->call);
    }

    double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
        optap_warn("the times that the program measures itself, with events too, are the host's and predict nothing");
        return (static_cast<Event*>(second)->program_ns - static_cast<Event*>(first)->program_ns) / 1e6;
    }
};

// Its state is a seed and an offset, as that of CUDA's Philox is. Each op takes a seed for the CPU's generator from it.
class Generator final : public c10::GeneratorImpl {
  public:
    explicit Generator(c10::DeviceIndex index) : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

    uint64_t next_seed() {
        std::lock_guard hold(mutex_);
        return optap_hash_step(optap_hash_step(0, state_[0]), state_[1] += 4);
    }

    void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
    uint64_t current_seed() const override { return state_[0]; }
    void set_offset(uint64_t offset) override { state_[1] = offset; }
    uint64_t get_offset() const override { return state_[1]; }
    uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), state_[0]; }

    void set_state(const c10::TensorImpl& state) override {
        at::detail::check_rng_state(state);
        TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size");
        std::memcpy(&state_, state.data(), sizeof state_);
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        at::TensorBase state = at::detail::empty_cpu({int64_t{sizeof state_}}, c10::kByte);
        std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
        return state.getIntrusivePtr();
    }

  private:
    Generator* clone_impl() const override {
        auto* clone = new Generator(device().index());
        clone->state_ = state_;
        return clone;
    }

    std::array<uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

inline std::vector<at::Generator>& default_generators = *new std::vector<at::Generator>;

struct Hooks final : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    int getNumGPUs() const override { return settings.devices; }
    c10::DeviceIndex deviceCount() const override { return settings.devices; }
    c10::DeviceIndex current_device() const override { return this_thread.device; }
    c10::DeviceIndex getCurrentDevice() const override { return this_thread.device; }
    void deviceSynchronize(c10::DeviceIndex index) const override { Guard().synchronizeDevice(index); }
    std::string showConfig() const override { return "  - A simulated " + settings.name + "\n"; }
    bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
    c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
    c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator; }
    c10::Device getDeviceFromPtr(void*) const override { return {c10::kCUDA, this_thread.device}; }
    at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
    const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generators[index_of({c10::kCUDA, index})]; }
};

inline void install_runtime() {
    for (int index = 0; index < settings.devices; index++) default_generators.push_back(at::make_generator<Generator>(index));
    c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
    // PyTorch consults its registry of hooks once, and has done so by now.
    static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace optap
