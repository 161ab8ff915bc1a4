// Tells a pause between ops in which the thread ran Python from one in which it waited, as a server does for a request.
#pragma once

#include <sys/resource.h>

#include "optap.h"

namespace optap {

// One thread's, and of its outermost ops.
class Pauses {
  public:
    // Asking the kernel takes a microsecond, so what is known of the thread may be a millisecond old.
    void end_op(int64_t now_ns) {
        ended_ns_ = now_ns;
        if (now_ns - asked_ns_ < shortest_ns) return;
        asked_ns_ = now_ns;
        before_ = ask();
    }

    void begin_op(optap_scope* op) {
        int64_t pause_ns = optap_start_of(op) - ended_ns_;
        if (pause_ns < shortest_ns || !ended_ns_) return;
        Usage now = ask();
        int64_t ran_ns = now.cpu_ns - before_.cpu_ns - (ended_ns_ - asked_ns_);
        if (now.waits == before_.waits || ran_ns > pause_ns / 10 * 9) optap_mark_after_python(op);
    }

  private:
    static constexpr int64_t shortest_ns = 1000000;

    struct Usage {
        int64_t cpu_ns, waits;
    };

    static Usage ask() {
        rusage used{};
        getrusage(RUSAGE_THREAD, &used);
        auto ns = [](timeval time) { return int64_t{time.tv_sec} * 1000000000 + time.tv_usec * 1000; };
        return {ns(used.ru_utime) + ns(used.ru_stime), used.ru_nvcsw};
    }

    int64_t ended_ns_, asked_ns_;
    Usage before_;
};

}  // namespace optap
