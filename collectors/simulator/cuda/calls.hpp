// The simulated runtime's calls, recorded as a real runtime's would be. The time inside a call is the emulation's, and
// the collector gives each kernel and transfer its duration.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Device.h>

#include <array>
#include <atomic>
#include <string>

#include "optap.h"

namespace optap {

constexpr int most_devices = 64;

inline struct {
    std::string name, vendor, target;
    int cores, devices;
    int64_t memory_bytes;
    bool computes;
} settings;

struct ThreadState {
    c10::DeviceIndex device;
    std::array<int64_t, most_devices> streams;
    int open_calls;
    bool is_fusing;  // its ops are parts of one kernel, and their results stay in registers
};

inline thread_local ThreadState this_thread;
inline std::atomic<int64_t> emulation_ns;

inline c10::DeviceIndex index_of(c10::Device device) {
    c10::DeviceIndex index = device.has_index() ? device.index() : this_thread.device;
    TORCH_CHECK(index < settings.devices, "CUDA error: invalid device ordinal. The simulated host has ", settings.devices,
                " devices");
    return index;
}

inline optap_device declared(c10::DeviceIndex index) {
    optap_device device = OPTAP_DEVICE(OPTAP_RUNTIME_CUDA, index);
    if (!optap_device_declared(device)) {
        optap_device_info info{device, settings.vendor.c_str(), settings.name.c_str(), settings.target.c_str(), nullptr,
                               settings.cores, settings.memory_bytes, true};
        optap_declare_device(&info);
    }
    return device;
}

inline optap_queue_record queue_of(c10::DeviceIndex index, int64_t stream) { return {stream, OPTAP_DEVICE(OPTAP_RUNTIME_CUDA, index), 1}; }

inline optap_queue_record current_queue(c10::DeviceIndex index) { return queue_of(index, this_thread.streams[index]); }

// One inside another records nothing, and neither do the ops inside it.
class Call {
  public:
    explicit Call(const char* name) : start_ns_(optap_now()), is_outermost_(!this_thread.open_calls++) {
        if (is_outermost_ && optap_recording()) scope_ = optap_begin_call(optap_intern_string(name));
    }

    ~Call() {
        this_thread.open_calls--;
        if (is_outermost_) emulation_ns += optap_now() - start_ns_;
        optap_end_call(scope_, 0);
    }

    uint64_t id() const { return scope_ ? optap_current_origin(scope_).call : 0; }

    void launch(c10::DeviceIndex index, const char* name, optap_text inputs, bool is_collective = false) const {
        if (!scope_) return;
        auto kernel = task<optap_kernel_record>(index);
        kernel.name = optap_intern_string(name);
        kernel.op_type = inputs;
        kernel.engine = OPTAP_ENGINE_GPU;
        kernel.communication = is_collective;
        optap_record_kernel(&kernel);
    }

    void transfer(c10::DeviceIndex index, optap_direction direction, int64_t bytes, optap_host_memory memory) const {
        if (!scope_) return;
        auto transfer = task<optap_transfer_record>(index);
        transfer.direction = direction;
        transfer.bytes = bytes;
        transfer.host_memory = memory;
        optap_record_transfer(&transfer);
    }

    void wait(optap_sync_kind kind, optap_queue_record awaited, uint64_t awaited_call = 0, const optap_queue_record* waiting = nullptr) const {
        if (!scope_ || !optap_device_declared(awaited.device)) return;  // a mere wait is no use of the device
        optap_origin origin = optap_current_origin(scope_);
        optap_sync_record sync{origin.op, origin.call, awaited_call, optap_start_of(scope_), 0,
                               waiting ? *waiting : optap_queue_record{-1, awaited.device, awaited.context}, awaited, uint8_t(kind)};
        optap_record_sync(&sync);
    }

  private:
    template <typename Record>
    Record task(c10::DeviceIndex index) const {
        Record record{};
        record.origin = optap_current_origin(scope_);
        record.start_ns = optap_start_of(scope_);
        record.stream = this_thread.streams[index];
        record.device = declared(index);
        record.timing = OPTAP_TIMING_SIMULATED;
        return record;
    }

    int64_t start_ns_;
    bool is_outermost_;
    optap_scope* scope_ = nullptr;
    at::DisableRecordFunctionGuard no_ops_;
};

inline void synchronize(optap_queue_record queue) { Call("cudaStreamSynchronize").wait(OPTAP_SYNC_KIND_STREAM, queue); }

}  // namespace optap
