// Finding the places whose live blocks pile up from step to step.
//
// Blocks are counted, not weighed, so a batch that grows is no leak. The count must keep reaching new highs until the
// end, so neither is a cache that has filled, or a list that is emptied each epoch. A concatenation can leak in a
// single block, so there bytes count: unless all else grows with them, as it does with the batch.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <vector>

#include "torch/tracking/calls.h"
#include "torch/tracking/sites.h"

namespace memkit::meter {

// Where a block was made.
struct Origin {
  Owner owner = 0;
  SiteId site = 0;

  auto operator<=>(const Origin&) const = default;

  struct Hash {
    size_t operator()(Origin origin) const { return uint64_t{origin.owner} << 32 | origin.site; }
  };
};

// What counts as a step. A tick of one clock restarts those after it: what piles up within a step is no leak.
enum Clock : uint8_t { kOptimizerSteps, kBackwardPasses, kModuleCalls, kClockCount };

// The blocks of one origin, at one tick.
struct Pile {
  int64_t step = 0, blocks = 0, bytes = 0;
  double seconds = 0;
  int64_t traffic = 0;  // What the whole step allocated, without concatenations.
};

struct Suspect {
  Origin origin;
  Clock clock;
  Pile from, to;
};

class Growth {
 public:
  void add(Origin origin, int64_t nbytes);
  void enlarge(Origin origin, int64_t nbytes) { accounts_[origin].bytes += nbytes; }
  void remove(Origin origin, int64_t nbytes);

  void tick(Clock clock, double seconds);
  // By the slowest clock that accuses each.
  std::vector<Suspect> suspects() const;

 private:
  struct Trend {
    int64_t highest = 0, latest = 0, first_step = 0;
    int64_t rises = 0, lone_rises = 0;  // New highs, and those that came with no more traffic.
    Pile second, last;                  // At those rises. The first may hold what is made only once.
  };

  struct Account {
    int64_t blocks = 0, bytes = 0;
    std::array<Trend, kClockCount> trends{};
  };

  bool is_leak(Origin origin, Clock clock, const Trend& trend) const;

  ska::flat_hash_map<Origin, Account, Origin::Hash> accounts_;
  std::array<int64_t, kClockCount> steps_{}, traffic_at_tick_{};
  int64_t traffic_ = 0;
};

}  // namespace memkit::meter
