// Follows each op through torch_npu's task queue, to the thread that launches its kernels.
//
// torch_npu numbers a task as it enqueues it. A hook there notes the op under that number. The task stays at the head
// of the queue while it runs, so the queue's thread finds its number there. Built against torch_npu's own headers,
// with access to their private members.
#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "optap.h"
#include "torch_npu/csrc/core/npu/NPUQueue.h"
#include "torch_npu/csrc/core/npu/interface/AsyncTaskQueueInterface.h"
#include "virtual_table.h"

namespace {

using Queue = c10_npu::Repository;
using Task = c10_npu::queue::QueueParas;
using namespace std::chrono_literals;

// ---- Reading a queue ----

// The member has had two names.
template <typename Q>
auto slots_of(const Q& queue) -> decltype(queue.data) { return queue.data; }
template <typename Q>
auto slots_of(const Q& queue) -> decltype(queue.datas) { return queue.datas; }

// A written slot is a Task and then its arguments, to which it points.
bool is_written(const Task* slot) { return slot->paramVal == slot + 1; }

// Found from where the second slot begins, since the header that says so needs all of ATen, which is slow to compile.
size_t slot_bytes(const char* slots) {
    static std::atomic<size_t> known{0};
    for (size_t bytes = sizeof(Task); !known.load(std::memory_order_relaxed) && bytes < 65536; bytes += alignof(Task))
        if (is_written(reinterpret_cast<const Task*>(slots + bytes))) known = bytes;
    return known.load(std::memory_order_relaxed);
}

// The task that is running, or is about to. Null if the queue is empty.
const Task* head_of(const Queue& queue) {
    size_t place = __atomic_load_n(&queue.read_idx.idx, __ATOMIC_ACQUIRE);
    if (place == __atomic_load_n(&queue.write_idx.idx, __ATOMIC_ACQUIRE)) return nullptr;
    auto* slots = static_cast<const char*>(slots_of(queue));
    return reinterpret_cast<const Task*>(place ? slots + place * slot_bytes(slots) : slots);
}

// ---- The queues that have been used: one for each device, or for each stream. torch_npu never frees them. ----

struct Known {
    std::atomic<Queue*> queue;
    std::atomic<pthread_t> thread;
    std::atomic<uint64_t> noted_until;  // one more than the number of its latest recorded task
};

std::array<Known, 4096> known_queues;

Known* remember(Queue* queue) {
    for (Known& known : known_queues) {
        Queue* found = known.queue;
        if (!found && known.queue.compare_exchange_strong(found, queue)) found = queue;
        if (found != queue) continue;
        if (!known.thread) known.thread = queue->consumer.native_handle();
        return &known;
    }
    return nullptr;
}

// ---- Notes, by task number. There is room for 16 full queues. ----

struct Note {
    std::atomic<uint64_t> until;  // one more than its task's number; zero while it is written
    uint32_t generation;
    optap_handover handover;
};

std::array<Note, 1 << 16> notes;
void (*torch_npu_enqueue)(Queue*, void*);

void enqueue(Queue* queue, void* task) {
    optap_handover handover;
    if (Known* known = optap_hand_over(&handover) ? remember(queue) : nullptr) {
        uint64_t number = static_cast<Task*>(task)->correlation_id;
        Note& note = notes[number % notes.size()];
        note.until = 0;
        note.generation = optap_generation();
        note.handover = handover;
        note.until.store(number + 1, std::memory_order_release);
        known->noted_until.store(number + 1, std::memory_order_relaxed);
    }
    torch_npu_enqueue(queue, task);
}

bool find_handover(optap_handover* handover) {
    pthread_t self = pthread_self();
    for (Known& known : known_queues) {
        if (!known.queue) break;
        const Task* task = known.thread == self ? head_of(*known.queue) : nullptr;
        if (!task) continue;
        const Note& note = notes[task->correlation_id % notes.size()];
        if (note.until != task->correlation_id + 1 || note.generation != optap_generation()) return false;
        *handover = note.handover;
        std::atomic_thread_fence(std::memory_order_acquire);
        return note.until == task->correlation_id + 1;
    }
    return false;
}

// The queues' threads do not exist in a child.
void forget_queues() {
    for (Known& known : known_queues)
        if (known.queue.exchange(nullptr)) known.thread = 0, known.noted_until = 0;
}

// In the C++ ABI a pointer to a virtual method begins with its offset in the table, plus one except on Arm.
size_t place_of_enqueue() {
    auto method = &c10_npu::NPUQueueBase::Enqueue;
    size_t offset;
    std::memcpy(&offset, &method, sizeof offset);
    return offset / sizeof(void*);
}

}  // namespace

// Returns false if the queue cannot be hooked. The hook stays for good, and does nothing outside a session.
extern "C" OPTAP_EXPORT bool optap_npu_follow_queues() {
    static bool hooked = [] {
        pthread_atfork(nullptr, nullptr, forget_queues);
        optap_find_handovers_with(find_handover);
        return optap_replace_virtual("libtorch_npu.so", "N7c10_npu10RepositoryE", place_of_enqueue(),
                                     reinterpret_cast<void*>(enqueue), reinterpret_cast<void**>(&torch_npu_enqueue));
    }();
    return hooked;
}

// Waits until the recorded ops' tasks have been launched. Returns false if a queue stands still for 5 s before that.
extern "C" OPTAP_EXPORT bool optap_npu_await_queues() {
    for (Known& known : known_queues) {
        if (!known.queue) break;
        uint64_t until = known.noted_until.exchange(0), running = until;
        auto moved_at = std::chrono::steady_clock::now();
        for (const Task* task; (task = head_of(*known.queue)) && task->correlation_id < until;) {
            if (running != task->correlation_id) moved_at = std::chrono::steady_clock::now();
            running = task->correlation_id;
            if (std::chrono::steady_clock::now() - moved_at > 5s) return false;
            std::this_thread::sleep_for(200us);
        }
    }
    return true;
}
