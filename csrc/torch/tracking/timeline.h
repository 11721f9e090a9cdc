// The level of memory over time, in bounded space.
//
// What a block is for shows only later: a gradient is born as any other result. So a sample starts as a total, and
// each block is credited to the samples that it spans once its kind is known.
#pragma once

#include <array>
#include <vector>

#include "torch/tracking/calls.h"

namespace memkit::meter {

enum Kind : uint8_t { kWeights, kGradients, kActivations, kOptimizerState, kTemporaries, kKindCount };

using ByKind = std::array<int64_t, kKindCount>;

struct Sample {
  uint64_t event = 0;
  double seconds = 0;
  int64_t level = 0;
  Place place;
  ByKind bytes{};
};

class Timeline {
 public:
  void add(const Sample& sample);
  void raise_latest(int64_t nbytes) { samples_.back().level += nbytes; }
  // For a block that has been live from the event `birth` up to the latest sample.
  void credit(uint64_t birth, Kind kind, int64_t nbytes);
  std::vector<Sample> samples() const;

 private:
  void thin_out();

  std::vector<Sample> samples_;  // Their `bytes` are differences from the sample before, so a credit changes one.
  ByKind latest_{};              // The sum of those differences.
};

}  // namespace memkit::meter
