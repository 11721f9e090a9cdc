// Which weights to keep in memory for good, and how much room to leave for the others to pass through.
#pragma once

#include <cstddef>
#include <vector>

namespace memkit {

struct WeightUse {
  size_t size;
  size_t need;  // The most that one operator has needed at once, this weight included.
  int uses;     // In a pass.
};

struct Residency {
  std::vector<bool> kept;
  size_t window = 0;  // Any operator's streamed weights fit in it together.
};

// Streams as few bytes a pass as it can, with room to read `prefetch` weights ahead if the budget allows that at all.
// A budget below the largest need is exceeded.
Residency plan_residency(const std::vector<WeightUse>& weights, size_t budget, size_t prefetch);

}  // namespace memkit
