// The Python line that an allocation is made for.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstring>
#include <vector>

#include "frames.h"

// As a plain function, which a hook can stand in for. Its header would add seconds to the build.
#define OPTAP_RUN_BACKWARD "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"
__attribute__((weak)) std::vector<at::Tensor> optap_run_backward(void* engine, const void* roots, const void* inputs, bool, bool,
                                                                 bool, const void* outputs) __asm__(OPTAP_RUN_BACKWARD);

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // -1 outside a backward pass
}

namespace optap {

class Callers {
  public:
    static inline std::atomic<optap_caller_finder*> finder;  // null if Python's frames cannot be read

    // Autograd's threads run no code of the program's, so what they allocate belongs to the line that waits for them.
    static const optap_label* find() {
        optap_caller_finder* find_caller = finder.load(std::memory_order_relaxed);
        const optap_label* backward = backward_.load(std::memory_order_acquire);
        if (backward && torch::autograd::get_current_graph_task_id() < 0) backward = nullptr;
        return find_caller ? find_caller(backward) : nullptr;
    }

    static optap_text text_of(const optap_label* caller) {
        if (!caller) return 0;
        optap_text text = optap_find_text(caller->hash);
        return text ? text : optap_define_text(caller->hash, caller->text, std::strlen(caller->text));
    }

    static std::vector<at::Tensor> run_backward(void* engine, const void* roots, const void* inputs, bool keeps_graph,
                                                bool makes_graph, bool accumulates, const void* outputs) {
        struct Running {
            Running() { backward_ = find(), backward_calls_++; }
            ~Running() {
                if (!--backward_calls_) backward_ = nullptr;
            }
        } running;
        return optap_run_backward(engine, roots, inputs, keeps_graph, makes_graph, accumulates, outputs);
    }

  private:
    static inline std::atomic<const optap_label*> backward_;
    static inline std::atomic<int> backward_calls_;
};

}  // namespace optap
