// Guesses when each buffer will be used next, on the assumption that the program repeats itself.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <unordered_map>

namespace memkit {

// Times count uses. The present is matched with an earlier time, and what followed then is expected now.
class UseOrder {
 public:
  static constexpr int64_t kNever = INT64_MAX / 2;

  int64_t now() const { return forgotten_ + uses_.size(); }

  int64_t period() const { return period_; }
  int64_t latest_use(int64_t key) const { return times_.contains(key) ? times_.at(key).back() : 0; }

  void note(int64_t key) {
    if (!uses_.empty() && uses_.back() == key) return;
    if (!period_ || at(now() - period_) != key) find_period(key);
    times_[key].push_back(now());
    uses_.push_back(key);
    if (uses_.size() <= kMostUses) return;
    const auto oldest = times_.find(uses_.front());
    oldest->second.pop_front();
    if (oldest->second.empty()) times_.erase(oldest);
    uses_.pop_front(), ++forgotten_;
  }

  // In uses from now. Those that are not expected come after `kNever`, the longest unused last.
  int64_t distance(int64_t key) const {
    const auto found = times_.find(key);
    if (found == times_.end()) return kNever + now();
    const auto next = std::ranges::lower_bound(found->second, now() - period_);
    return next == found->second.end() ? kNever + now() - found->second.back() : *next + period_ - now();
  }

  // Calls `visit(key, distance)` for the coming uses until it returns false, for one period at most.
  template <class Visit>
  void predict(Visit visit) const {
    for (int64_t distance = 0; distance < period_ && visit(at(now() - period_ + distance), distance);) ++distance;
  }

 private:
  static constexpr size_t kMostUses = 1 << 18;
  static constexpr int64_t kCandidates = 32, kContext = 32;

  int64_t at(int64_t time) const { return uses_[time - forgotten_]; }

  // Of the key's earlier uses, the one that came after the most of the same. That tells a forward pass from a backward.
  void find_period(int64_t key) {
    const auto found = times_.find(key);
    if (found == times_.end()) return;
    int64_t longest = -1, tried = 0;
    for (auto time = found->second.rbegin(); time != found->second.rend() && tried++ < kCandidates; ++time) {
      int64_t same = 0;
      while (same < kContext && *time - same > forgotten_ && at(*time - same - 1) == at(now() - same - 1)) ++same;
      if (same > longest) longest = same, period_ = now() - *time;
    }
  }

  std::deque<int64_t> uses_;
  std::unordered_map<int64_t, std::deque<int64_t>> times_;
  int64_t forgotten_ = 0, period_ = 0;
};

}  // namespace memkit
