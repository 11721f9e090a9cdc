#include "torch/tracking/timeline.h"

#include <algorithm>

namespace memkit::meter {
namespace {

constexpr size_t kMostSamples = 4096;
constexpr size_t kSlices = 640;

void add_to(ByKind& sum, const ByKind& more) {
  for (size_t kind = 0; kind < kKindCount; ++kind) sum[kind] += more[kind];
}

}  // namespace

void Timeline::add(const Sample& sample) {
  if (samples_.size() == kMostSamples) thin_out();
  samples_.push_back(sample);
  for (size_t kind = 0; kind < kKindCount; ++kind) samples_.back().bytes[kind] = -std::exchange(latest_[kind], 0);
}

void Timeline::credit(uint64_t birth, Kind kind, int64_t nbytes) {
  std::ranges::lower_bound(samples_, birth, {}, &Sample::event)->bytes[kind] += nbytes;
  latest_[kind] += nbytes;
}

std::vector<Sample> Timeline::samples() const {
  auto summed = samples_;
  for (size_t index = 1; index < summed.size(); ++index) add_to(summed[index].bytes, summed[index - 1].bytes);
  return summed;
}

// Keeps the highest, the lowest and the last sample of each slice of time, which draw the same outline as all of them.
void Timeline::thin_out() {
  const double width = samples_.back().seconds / kSlices;
  std::vector<Sample> kept;
  kept.reserve(kMostSamples);
  ByKind carried{};
  for (auto first = samples_.begin(); first != samples_.end();) {
    const double limit = width > 0 ? (static_cast<size_t>(first->seconds / width) + 1) * width : 0;
    const auto end = std::find_if(first + 1, samples_.end(), [&](const Sample& each) { return each.seconds > limit; });
    const auto highest = std::ranges::max_element(first, end, {}, &Sample::level);
    const auto lowest = std::ranges::min_element(first, end, {}, &Sample::level);
    for (; first != end; ++first) {
      add_to(carried, first->bytes);
      if (first != highest && first != lowest && first + 1 != end) continue;
      kept.push_back(*first);
      kept.back().bytes = std::exchange(carried, {});
    }
  }
  samples_ = std::move(kept);
}

}  // namespace memkit::meter
