// Chooses about one op in 32 to time the callbacks of. A loop at start-up would not do: what an op costs depends on how
// cold the program leaves the caches, and on how fast the machine is just then.
#pragma once

#include <c10/macros/Macros.h>

#include <algorithm>

#include "optap.h"

namespace optap {

// One thread's.
class OwnCost {
  public:
    // The time now if this op is to be timed, or else zero.
    C10_ALWAYS_INLINE int64_t begin_op() { return C10_LIKELY(ops_to_skip_--) ? 0 : begin_timing(); }

    // Beyond the limit, the thread was interrupted or met a new shape.
    static int32_t limited(int64_t ns) { return static_cast<int32_t>(std::clamp<int64_t>(ns, 1, 2000)); }

  private:
    C10_NOINLINE int64_t begin_timing() {
        int64_t now_ns = optap_now();
        ops_to_skip_ = 16 + optap_hash_step(0, now_ns) % 32;  // or it could be the same ops in every step
        return now_ns;
    }

    uint32_t ops_to_skip_;
};

}  // namespace optap
