// The window must hold the largest streamed weight, so keeping a few large ones can pay twice: they are not read, and
// the window shrinks. Each size is tried as the largest that is streamed.
#include "core/residency.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <tuple>

namespace memkit {
namespace {

// Reading a weight this much smaller than the largest costs more in overhead than keeping it does in room.
constexpr size_t kTinyShare = 64;

struct Candidate {
  Residency plan;
  double cost;
};

size_t bit_reversed(size_t index) {
  size_t reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (index >> bit & 1) << (31 - bit);
  return reversed;
}

std::optional<Candidate> stream_up_to(size_t largest, const std::vector<WeightUse>& weights,
                                      const std::vector<size_t>& by_priority, size_t budget, size_t prefetch) {
  Residency plan{std::vector<bool>(weights.size())};
  size_t need = 0, taken = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    plan.kept[i] = weights[i].size > largest;
    taken += plan.kept[i] ? weights[i].size : 0;
    need = std::max(need, plan.kept[i] ? 0 : weights[i].need);
  }
  if (taken + need > budget) return std::nullopt;
  auto keep_while_leaving = [&](size_t room, size_t largest_to_keep) {
    for (size_t i : by_priority) {
      if (plan.kept[i] || weights[i].size > largest_to_keep || taken + weights[i].size + room > budget) continue;
      plan.kept[i] = true;
      taken += weights[i].size;
    }
  };
  keep_while_leaving(need, largest / kTinyShare);
  const size_t wanted = need * (1 + std::min(prefetch, weights.size()));
  plan.window = std::min(wanted, budget - taken);
  keep_while_leaving(plan.window, largest);

  double streamed = 0;
  for (size_t i = 0; i < weights.size(); ++i) streamed += plan.kept[i] ? 0 : double(weights[i].size) * weights[i].uses;
  // With no room to read ahead, compute waits for every byte.
  const double exposed = wanted > need ? double(wanted - plan.window) / (wanted - need) : 0;
  return Candidate{std::move(plan), streamed * (1 + exposed)};
}

}  // namespace

Residency plan_residency(const std::vector<WeightUse>& weights, size_t budget, size_t prefetch) {
  std::set<size_t> sizes{0};
  for (const auto& weight : weights) {
    sizes.insert(weight.size);
    budget = std::max(budget, weight.need);
  }
  // Among equals, kept weights are spread over the model, so that reading goes on while they are used.
  std::vector<size_t> by_priority(weights.size());
  std::iota(by_priority.begin(), by_priority.end(), 0);
  std::ranges::sort(by_priority, {}, [&](size_t i) { return std::tuple(-weights[i].uses, bit_reversed(i)); });

  std::optional<Candidate> best;
  for (size_t largest : sizes) {
    auto candidate = stream_up_to(largest, weights, by_priority, budget, prefetch);
    if (candidate && (!best || candidate->cost < best->cost)) best = std::move(candidate);
  }
  return best->plan;
}

}  // namespace memkit
