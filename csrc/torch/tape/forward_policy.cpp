#include "torch/tape/forward_policy.h"

#include "torch/compat.h"
#include "torch/lazy/tensor.h"
#include "torch/pool/lock.h"

namespace memkit::tape {

ForwardPolicy::ForwardPolicy(Tape& tape, std::vector<std::shared_ptr<ForwardPlan>> plans, bool may_be_greedy)
    : tape_(tape), plans_(std::move(plans)), may_be_greedy_(may_be_greedy && tape.device.is_cpu()) {}

ForwardPlan::Action ForwardPolicy::action(int value) const {
  return plans_.empty() || size_t(value) >= plans_[0]->actions.size() ? ForwardPlan::kDrop : plans_[0]->actions[value];
}

bool ForwardPolicy::can_drop(int value) const { return tape_.values[value].resident && !tape_.values[value].fixed(); }

void ForwardPolicy::check_plans(size_t position, const Op& op) {
  if (plans_.empty()) return;
  const auto followed = plans_[0];
  std::erase_if(plans_, [&](const auto& plan) {
    return position >= plan->structure.size() || plan->structure[position] != op.structure ||
           (plan->elements[position] < op.elements && !may_be_greedy_);
  });
  if (!plans_.empty() && plans_[0]->elements[position] != op.elements) exact_ = false;
  if (!plans_.empty()) tape_.leave_to_pool(plans_[0]->left_to_pool[position]);
  allow_leaving(plans_.empty() ? 0 : plans_[0]->slack[position]);
  if (is_greedy() || (!plans_.empty() && plans_[0] == followed)) return;
  for (size_t value = 0; value < tape_.values.size(); ++value)
    if (can_drop(value) && action(value) == ForwardPlan::kDrop) tape_.drop(value);
}

void ForwardPolicy::consider(int index, const c10::Storage& storage) {
  const Value& value = tape_.values[index];
  const bool saved = tape_.buffers[value.buffer].slots > 0;
  if (value.fixed() ? saved : action(index) != ForwardPlan::kDrop || (saved && is_greedy())) tape_.hold(index, storage);
}

void ForwardPolicy::program_released(int value) {
  if (action(value) < ForwardPlan::kOffload || !can_drop(value)) return;
  tape_.offload(value);
  if (action(value) == ForwardPlan::kOffload) tape_.drop(value);
}

void ForwardPolicy::allow_leaving(int64_t nbytes) { tape_.mover.allow_leaving(nbytes); }

// The oldest go first, since the backward pass needs them last, and those that a plan wants go last of all.
void ForwardPolicy::drop_for(size_t nbytes, meter::Giving giving) {
  auto fits = [&] { return tape_.meter.current() + int64_t(nbytes) <= tape_.budget; };
  // The recipes' lock comes after ours. Under the pool's, a value that is dropped is not freed at once.
  if (fits() || lazy::RecipeLock::held_by_this_thread() || pool::Lock::is_held_by_this_thread()) return;
  std::lock_guard lock(locks::residency);
  for (bool wanted_too : {false, true}) {
    if (wanted_too && giving == meter::Giving::kUnplanned) return;
    for (size_t value = 0; value < tape_.values.size(); ++value) {
      if (tape_.values[value].fixed() || (!wanted_too && action(value) != ForwardPlan::kDrop)) continue;
      if (const auto& bytes = tape_.values[value].resident; !bytes || compat::has_other_owners(bytes)) continue;
      const int64_t before = tape_.meter.current();
      tape_.drop(value);
      tape_.meter.overlook(before - tape_.meter.current());
      if (fits()) return;
    }
  }
}

}  // namespace memkit::tape
