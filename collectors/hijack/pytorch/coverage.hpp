// How much memory lies under ranges that may overlap, as an array and its slices do.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>

namespace optap {

class Coverage {
  public:
    // Adds a range if `bytes` is positive, or takes one away. Returns the change in the bytes under any range.
    int64_t change(const void* address, int64_t bytes) {
        auto start = reinterpret_cast<uintptr_t>(address);
        auto first = split_at(start), last = split_at(start + (bytes > 0 ? bytes : -bytes));
        int64_t changed = 0;
        for (auto at = first; at != last; ++at) {
            auto length = static_cast<int64_t>(std::next(at)->first - at->first);
            if (bytes > 0 && !at->second++) changed += length;
            if (bytes < 0 && at->second && !--at->second) changed -= length;
        }
        if (last != first) join_at(last);
        join_at(first);
        return changed;
    }

    void clear() { depths_.clear(); }

  private:
    using Depths = std::map<uintptr_t, int64_t>;  // how many ranges lie from each address to the next

    int64_t depth_before(Depths::iterator at) { return at == depths_.begin() ? 0 : std::prev(at)->second; }

    Depths::iterator split_at(uintptr_t address) {
        auto next = depths_.lower_bound(address);
        return depths_.try_emplace(next, address, depth_before(next));
    }

    void join_at(Depths::iterator at) {
        if (at->second == depth_before(at)) depths_.erase(at);
    }

    Depths depths_;
};

}  // namespace optap
