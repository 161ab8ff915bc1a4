// Follows PyTorch's allocators through their own calls. PyTorch reports blocks only to the one profiler that owns its
// state, and taking that would shut out torch.profiler.
#pragma once

#include <ATen/MapAllocator.h>
#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string>

#include "borrowed.hpp"
#include "coverage.hpp"
#include "pool.hpp"
#include "redirect.h"
#include "step.h"

namespace optap {

// The size and holder of each block, which a free does not state.
class Blocks {
  public:
    C10_ALWAYS_INLINE bool add(const void* block, Claim claim) try {
        Shard& shard = shard_of(block);
        std::lock_guard hold(shard);
        shard.claims[block] = claim;
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }

    bool has(const void* block) {
        Shard& shard = shard_of(block);
        std::lock_guard hold(shard);
        return shard.claims.count(block);
    }

    // Zeros for a block from before the recording.
    C10_ALWAYS_INLINE Claim take(const void* block) {
        Shard& shard = shard_of(block);
        std::lock_guard hold(shard);
        auto found = shard.claims.find(block);
        if (found == shard.claims.end()) return {};
        Claim claim = found->second;
        shard.claims.erase(found);
        return claim;
    }

    void clear() {
        for (Shard& shard : shards_) {
            std::lock_guard hold(shard);
            shard.claims.clear();
        }
    }

  private:
    struct alignas(64) Shard : SpinLock {
        ska::flat_hash_map<const void*, Claim> claims;
    };

    // By malloc's arenas of 64 MiB, so that a thread keeps to few shards and finds them in its cache.
    Shard& shard_of(const void* block) {
        return shards_[optap_hash_step(0, reinterpret_cast<uintptr_t>(block) >> 26) % shards_.size()];
    }

    std::array<Shard, 16> shards_;
};

struct Host {
    // Borrowed memory may overlap itself, a mapping or PyTorch's own.
    C10_NOINLINE int64_t cover(const void* block, int64_t change) try {
        std::lock_guard hold(coverage_lock);
        return coverage.change(block, change);
    } catch (const std::bad_alloc&) {
        return 0;
    }

    // For a block of PyTorch's own. The small ones are too many to keep in order.
    int64_t change_of(const void* block, int64_t change) {
        return C10_LIKELY(std::abs(change) < large_block_bytes) ? change : cover(block, change);
    }

    Blocks blocks;
    SpinLock coverage_lock;
    Coverage coverage;
    Pool pool{};
    std::atomic<int64_t> bytes{0}, next_heap_sample_bytes{16 << 20}, heap_sampled_at_bytes{0};
};

class Memory {
  public:
    static constexpr std::array device_types{c10::DeviceType::CUDA, c10::DeviceType::XPU, c10::DeviceType::PrivateUse1};

    struct Device {
        Pool pool;
        std::atomic<Blocks*> blocks;  // made at its first, and never freed
        std::atomic<bool> in_use, reports_itself;
    };

    // The hooks go during a pause, which should cost nothing. So each window begins with no blocks known.
    static void enable(bool enabled) {
        [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, in_child);
        if (enabled == enabled_) return;
        if (enabled) reset();
        enabled_ = enabled;
        if ((Pool::levels_only = optap_has_budget())) return hook_devices();
        // Frees first, or a block could be seen to come and not to go.
        bool hooked = redirect("_ZN3c108free_cpuEPv", c10::free_cpu, free_on_host) &&
                      redirect("_ZN3c109alloc_cpuEm", c10::alloc_cpu, allocate_on_host);
        if (!hooked) optap_warn("the memory of CPU tensors is not recorded: this build of PyTorch cannot be hooked there");
        sees_lift_fresh_ = redirect("_ZN2at6native10lift_freshERKNS_6TensorE", optap_lift_fresh, lift_fresh);
        redirect("_ZN2at11TensorMaker11make_tensorEv", optap_make_tensor, make_tensor);
        if (optap_run_backward) redirect(OPTAP_RUN_BACKWARD, optap_run_backward, Callers::run_backward);
        optap_sample_between_steps(between_steps);
        hook_devices();
    }

    // The allocators for CUDA, ROCm and XPU make these calls for every block and failure, whether or not a profiler is running.
    static void hook_devices() {
        redirect("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", c10::reportMemoryUsageToProfiler, report);
        redirect("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", c10::reportOutOfMemoryToProfiler, report_failure);
    }

    static void count_earlier(c10::ArrayRef<c10::TensorImpl*> tensors) {
        if (!enabled_ || Pool::levels_only) return;
        for (const c10::TensorImpl* tensor : tensors) {
            follow_earlier(*tensor);
            if (tensor->autograd_meta() && tensor->grad().defined()) follow_earlier(*tensor->grad().unsafeGetTensorImpl());
        }
        count(nullptr, 0);
    }

    static void record_levels(int64_t now_ns) {
        for_each_pool([](Pool& pool, optap_device device) { pool.record_level(device); });
        if (now_ns >= holders_due_ns_) record_holders(OPTAP_MOMENT_INTERVAL);
    }

    // Null for a device of another type.
    static Device* find(c10::Device device) {
        size_t type = std::find(device_types.begin(), device_types.end(), device.type()) - device_types.begin();
        if (type == device_types.size() || device.index() < 0) return nullptr;
        return &devices_[device.index() * device_types.size() + type];
    }

    static void update(Device& device, const void* block, int64_t change, int64_t bytes, int64_t reserved_bytes) {
        if (Pool::levels_only) change = 0;
        if (optap_device key = use(device)) device.pool.update(key, block, change, bytes, reserved_bytes, follow(device, block, change));
    }

    // For a PrivateUse1 backend that reports to nobody else.
    static void note_block(int index, const void* block, int64_t change) {
        Device& device = *find(c10::Device(c10::DeviceType::PrivateUse1, index));
        if (optap_device key = enabled_ && !Pool::levels_only ? use(device) : 0) device.pool.note_block(key, block, change, follow(device, block, change));
    }

    static void note_failure(c10::Device where, int64_t change, int64_t bytes, int64_t reserved_bytes) {
        Device* device = enabled_ ? find(where) : nullptr;
        if (optap_device key = device ? use(*device) : 0) device->pool.record_failure(key, change, bytes, reserved_bytes);
    }

  private:
    // Its key, or zero if nothing is recording.
    static optap_device use(Device& device) {
        int at = static_cast<int>(&device - devices_.data());
        return C10_LIKELY(device.in_use) || declare(at) ? key_of(at) : 0;
    }

    // Returns the line of a new block, if it gets one.
    static const optap_label* follow(Device& device, const void* block, int64_t change) {
        const optap_label* caller = nullptr;
        if (change > 0) claim(*device.blocks, device.pool.holders, block, change, caller);
        if (change < 0) release(*device.blocks, device.pool.holders, block);
        return caller;
    }

    C10_ALWAYS_INLINE static bool claim(Blocks& blocks, Holders& holders, const void* block, int64_t bytes,
                                        const optap_label*& caller) {
        Claim claim = holders.add(bytes, caller);
        return C10_LIKELY(blocks.add(block, claim)) || (holders.remove(claim), false);
    }

    // Returns the block's size, or zero if it is not known.
    C10_ALWAYS_INLINE static int64_t release(Blocks& blocks, Holders& holders, const void* block) {
        Claim claim = blocks.take(block);
        if (claim.bytes) holders.remove(claim);
        return claim.bytes;
    }

    template <typename Visit>
    static void for_each_pool(Visit visit) {
        visit(host_->pool, OPTAP_HOST);
        for (int at = 0; at < devices_seen_; at++)
            if (devices_[at].in_use) visit(devices_[at].pool, key_of(at));
    }

    static void record_holders(optap_moment moment) {
        holders_due_ns_ = optap_now() + 1000000000;
        for_each_pool([&](Pool& pool, optap_device device) { pool.record_holders(device, moment); });
    }

    // After each of the first steps, and then whenever their number has grown by 3%, or a second is nearly up.
    static void between_steps() {
        if (!enabled_ || (++step_ends_ < next_step_end_ && optap_now() < holders_due_ns_ - 250000000)) return;
        next_step_end_ = step_ends_ + step_ends_ / 32;
        record_holders(OPTAP_MOMENT_STEP);
    }

    template <typename Function>
    static int redirect(const char* symbol, Function* original, Function* hook) {
        return optap_redirect(symbol, reinterpret_cast<void*>(enabled_ ? hook : original), reinterpret_cast<void*>(hook));
    }

    static void reset() {
        for (int at = 0; at < devices_seen_; at++) {
            devices_[at].pool.reset();
            devices_[at].in_use = false;
            if (Blocks* blocks = devices_[at].blocks) blocks->clear();
        }
        resets_++;
        step_ends_ = next_step_end_ = 0;
        host_->blocks.clear();
        host_->pool.reset();
        host_->bytes = 0;
        std::lock_guard hold(host_->coverage_lock);
        host_->coverage.clear();
    }

    // The parent's blocks are not the child's, and another thread may have left their table locked.
    static void in_child() {
        host_ = new Host;
        for (int at = 0; at < devices_seen_; at++) devices_[at].blocks = nullptr, devices_[at].pool.holders.abandon();
        reset();
    }

    static void* allocate_on_host(size_t size) {
        auto change = static_cast<int64_t>(size);
        void* block;
        try {
            block = c10::alloc_cpu(size);
        } catch (const std::exception&) {
            host_->pool.record_failure(OPTAP_HOST, change, host_->bytes, -1);
            throw;
        }
        const optap_label* caller = nullptr;
        if (!block || !claim(host_->blocks, host_->pool.holders, block, change, caller)) return block;
        int64_t bytes = count(block, host_->change_of(block, change), caller);
        // Or the heap, which is sampled between steps, would seem to peak far below the tensors in it.
        if (C10_UNLIKELY(bytes >= host_->next_heap_sample_bytes.load(std::memory_order_relaxed))) {
            host_->next_heap_sample_bytes = bytes + bytes / 16;
            host_->heap_sampled_at_bytes = bytes;
            optap_sample_heap();
        }
        return block;
    }

    static void free_on_host(void* block) {
        if (int64_t size = release(host_->blocks, host_->pool.holders, block)) count(block, host_->change_of(block, -size));
        c10::free_cpu(block);
        // Or that height could pass for the heap's last level.
        if (C10_UNLIKELY(host_->bytes < host_->heap_sampled_at_bytes / 2) && host_->heap_sampled_at_bytes.exchange(0))
            optap_sample_heap();
    }

    C10_ALWAYS_INLINE static int64_t count(const void* block, int64_t change, const optap_label* caller = nullptr) {
        int64_t bytes = host_->bytes += change;
        host_->pool.update(OPTAP_HOST, block, change, bytes, -1, caller);
        return bytes;
    }

    // from_numpy goes on to call aten::lift_fresh, which is then the op that made the tensor.
    static at::Tensor make_tensor(at::TensorMaker* maker) {
        at::Tensor tensor = optap_make_tensor(maker);
        GiveBack* give_back = give_back_of(*tensor.unsafeGetTensorImpl());
        if (give_back && !(sees_lift_fresh_ && is_from_numpy(*give_back))) follow_borrowed(tensor.storage(), *give_back);
        return tensor;
    }

    static at::Tensor lift_fresh(const at::Tensor& tensor) {
        GiveBack* give_back = give_back_of(*tensor.unsafeGetTensorImpl());
        if (give_back && is_from_numpy(*give_back)) follow_borrowed(tensor.storage(), *give_back);
        return optap_lift_fresh(tensor);
    }

    static void follow_borrowed(const c10::Storage& storage, GiveBack& give_back, bool is_earlier = false) {
        const void* block = storage.data();
        auto size = static_cast<int64_t>(storage.nbytes());
        if (size < large_block_bytes && host_->blocks.has(block)) return;
        int64_t added = host_->cover(block, size);
        const optap_label* caller = nullptr;
        Claim claim = added > 0 && !is_earlier ? host_->pool.holders.add(added, caller) : Claim{};
        give_back = [block, size, claim, resets = resets_.load(), original = std::move(give_back)](void* data) {
            if (resets == resets_ && claim.bytes) host_->pool.holders.remove(claim);
            if (resets == resets_) count(block, host_->cover(block, -size));
            original(data);
        };
        count(block, added, caller);
    }

    // Only where the end of its memory will be seen.
    static void follow_earlier(const c10::TensorImpl& tensor) {
        const c10::Storage& storage = tensor.unsafe_storage();
        if (!storage || storage.device_type() != c10::kCPU) return;
        const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
        if (GiveBack* give_back = give_back_of(tensor)) {
            follow_borrowed(storage, *give_back, true);
        } else if (auto* mapping = at::MapAllocator::fromDataPtr(data)) {
            follow_mapping(mapping->data(), static_cast<int64_t>(mapping->size()), true);
        } else if (data && data.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter() && !host_->blocks.has(data.get())) {
            auto size = static_cast<int64_t>(storage.nbytes());
            if (host_->blocks.add(data.get(), {size, 0})) host_->bytes += host_->change_of(data.get(), size);
        }
    }

    static void report(void* block, int64_t change, size_t bytes, size_t reserved_bytes, c10::Device where) {
        if (Device* device = find(where)) {
            device->reports_itself.store(true, std::memory_order_relaxed);
            update(*device, block, change, static_cast<int64_t>(bytes), static_cast<int64_t>(reserved_bytes));
        } else if (where.is_cpu() && block && !bytes && !Pool::levels_only) {  // the CPU allocator's reports come with its total
            follow_mapping(block, change);
        }
        c10::reportMemoryUsageToProfiler(block, change, bytes, reserved_bytes, where);
    }

    // The host's failures are seen in allocate_on_host.
    static void report_failure(int64_t change, size_t bytes, size_t reserved_bytes, c10::Device where) {
        note_failure(where, change, static_cast<int64_t>(bytes), static_cast<int64_t>(reserved_bytes));
        c10::reportOutOfMemoryToProfiler(change, bytes, reserved_bytes, where);
    }

    // Shared memory and mapped files. The end of one is reported after it is unmapped, when its address may be in
    // use again, so its key is one that no allocated block has.
    static void follow_mapping(void* block, int64_t change, bool is_earlier = false) {
        const void* key = static_cast<char*>(block) + 1;
        if (int64_t size = release(host_->blocks, host_->pool.holders, key)) count(block, host_->cover(block, -size));
        if (change <= 0) return;
        const optap_label* caller = nullptr;
        if (is_earlier ? host_->blocks.add(key, {change, 0}) : claim(host_->blocks, host_->pool.holders, key, change, caller))
            count(block, host_->cover(block, change), caller);
    }

    static c10::DeviceType type_of(int at) { return device_types[at % device_types.size()]; }

    static optap_device key_of(int at) { return OPTAP_DEVICE(runtimes_[at % device_types.size()], at / device_types.size()); }

    C10_NOINLINE static bool declare(int at) {
        if (!optap_recording() && !Pool::levels_only) return false;
        std::string type = c10::DeviceTypeName(type_of(at), true), name = type + ":" + std::to_string(at / device_types.size());
        runtimes_[at % device_types.size()] = type == "cuda"  ? (OPTAP_TORCH_IS_ROCM ? OPTAP_RUNTIME_HIP : OPTAP_RUNTIME_CUDA)
                                              : type == "npu" ? OPTAP_RUNTIME_ASCEND
                                                              : OPTAP_RUNTIME_OTHER;
        optap_device_info info{};  // stands in only where no runtime probe has described the device
        info.device = key_of(at);
        info.name = name.c_str();
        optap_declare_device(&info);
        if (Blocks* none = nullptr; !devices_[at].blocks) devices_[at].blocks.compare_exchange_strong(none, new Blocks);
        for (int seen = devices_seen_; seen <= at && !devices_seen_.compare_exchange_weak(seen, at + 1);) continue;
        return devices_[at].in_use = true;
    }

    static inline std::atomic<bool> enabled_, sees_lift_fresh_;
    static inline std::atomic<uint32_t> resets_;
    static inline std::atomic<int64_t> step_ends_, next_step_end_, holders_due_ns_;
    static inline Host* host_ = new Host;  // never freed, since tensors may be freed during exit
    static inline std::array<Device, 128 * device_types.size()> devices_;
    static inline std::array<std::atomic<optap_runtime>, device_types.size()> runtimes_;
    static inline std::atomic<int> devices_seen_;
};

}  // namespace optap
