// Which values a forward pass holds on to, before anyone knows how it will go on.
#pragma once

#include "torch/checkpoint/tape.h"

namespace memkit::checkpoint {

// The plan of an earlier pass. It is safe to follow for as long as this one runs the same operators, on no more data.
struct Guide {
  enum Fate : uint8_t { kDrop, kKeep, kPark, kKeepAndPark };

  std::vector<size_t> structure, elements;  // For each operator.
  std::vector<Fate> fates;                  // For each value.
};

// It follows the first guide that still matches. Without an exact one, it also holds every saved value on the CPU,
// where it hears of each allocation in time to drop some. On an accelerator it does not, and holds nothing more.
class Keeper final : meter::BeforeHostAllocation {
 public:
  Keeper(Tape& tape, std::vector<std::shared_ptr<Guide>> guides, bool hoard);

  void check_guides(size_t position, const Op& op);
  // For a value that has just been made or saved.
  void consider(int value, const c10::Storage& storage);
  void program_released(int value);
  // Drops values until `nbytes` more fit the budget, or none is left.
  void make_room(size_t nbytes) override;
  bool hoards() const { return hoard_ && (guides_.empty() || !exact_); }

 private:
  Guide::Fate fate(int value) const;
  bool can_drop(int value) const;

  Tape& tape_;
  std::vector<std::shared_ptr<Guide>> guides_;
  const bool hoard_;
  bool exact_ = true;
};

}  // namespace memkit::checkpoint
