// Learns the order in which weights are used, and guesses what comes next.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

namespace memkit {

class UseOrder {
 public:
  // Returns true when a pass seems to have come round again. That is said at most once for each doubling of the uses.
  bool note(size_t weight) {
    if (weight == recent_.second) return false;
    if (weight >= counts_.size()) counts_.resize(weight + 1);
    ++counts_[weight], ++total_;
    // The last two weights tell a forward pass from a backward one.
    const bool familiar = !next_.insert_or_assign(recent_, weight).second;
    recent_ = {recent_.second, weight};
    if (!familiar || total_ < 2 * total_when_told_) return false;
    total_when_told_ = total_;
    return true;
  }

  // Calls `visit` with the coming weights until it returns false, for one pass at most.
  template <class Visit>
  void predict(Visit visit) const {
    auto recent = recent_;
    for (size_t steps = 0; steps < next_.size(); ++steps) {
      auto found = next_.find(recent);
      if (found == next_.end() || !visit(found->second)) return;
      recent = {recent.second, found->second};
    }
  }

  // For each of `size` weights, its uses in a pass. The median weight counts as used once.
  std::vector<int> uses(size_t size) const {
    std::vector<size_t> used;
    std::ranges::copy_if(counts_, std::back_inserter(used), [](size_t count) { return count > 0; });
    std::vector<int> result(size, total_when_told_ ? 0 : 1);
    if (!total_when_told_) return result;
    std::ranges::sort(used);
    const size_t passes = used[used.size() / 2];
    for (size_t i = 0; i < counts_.size(); ++i) result[i] = (counts_[i] + passes / 2) / passes;
    return result;
  }

 private:
  using Pair = std::pair<size_t, size_t>;

  Pair recent_{-1, -1};
  std::map<Pair, size_t> next_;
  std::vector<size_t> counts_;
  size_t total_ = 0, total_when_told_ = 0;
};

}  // namespace memkit
