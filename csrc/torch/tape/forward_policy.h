// Which values a forward pass holds on to, before anyone knows how it will go on.
#pragma once

#include "torch/tape/tape.h"

namespace memkit::tape {

// The plan of an earlier pass. It is safe to follow for as long as this one runs the same operators, on no more data.
// On the CPU it is a guide even on more.
struct ForwardPlan {
  enum Action : uint8_t { kDrop, kKeep, kOffload, kKeepAndOffload };

  std::vector<size_t> structure, elements;     // For each operator.
  std::vector<int64_t> slack;                  // For each operator, the room that the plan leaves unused.
  std::vector<std::vector<int>> left_to_pool;  // For each operator, the buffers that it stops counting there.
  std::vector<bool> runs_again;                // For each operator.
  std::vector<Action> actions;                 // For each value.
};

// It follows the first plan that still matches. Without an exact one, it also holds every saved value on the CPU,
// where it hears of each allocation in time to drop some. On an accelerator it does not, and holds nothing more.
class ForwardPolicy final : meter::BeforeHostAllocation {
 public:
  ForwardPolicy(Tape& tape, std::vector<std::shared_ptr<ForwardPlan>> plans, bool may_be_greedy);

  void check_plans(size_t position, const Op& op);
  // For a value that has just been made or saved.
  void consider(int value, const c10::Storage& storage);
  void program_released(int value);
  // Offloaded values may keep this much memory until their copies end, so that nothing has to wait for those yet.
  void allow_leaving(int64_t nbytes);
  // Drops values until `nbytes` more fit the budget, or none is left.
  void drop_for(size_t nbytes, meter::Giving giving);
  bool may_run_again(size_t position) const { return plans_.empty() || !exact_ || plans_[0]->runs_again[position]; }
  bool is_greedy() const { return may_be_greedy_ && (plans_.empty() || !exact_); }

 private:
  // The host's memory takes nothing from an accelerator's budget.
  void make_room(size_t nbytes, meter::Giving giving) override {
    if (tape_.device.is_cpu()) drop_for(nbytes, giving);
  }
  ForwardPlan::Action action(int value) const;
  bool can_drop(int value) const;

  Tape& tape_;
  std::vector<std::shared_ptr<ForwardPlan>> plans_;
  const bool may_be_greedy_;
  bool exact_ = true;
};

}  // namespace memkit::tape
