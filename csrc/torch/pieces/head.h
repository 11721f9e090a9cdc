// Deciding how a head's product is held, by the room that there is.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "torch/meter/meter.h"
#include "torch/ops/below_autograd.h"
#include "torch/pool/account.h"
#include "torch/pool/scope.h"

namespace memkit::pieces {

struct Heads {
  std::vector<int64_t> widths;  // A product with so many columns may be one.
  int64_t budget;               // For the pass.
  int64_t gradients;            // Of that, what the weights' new gradients will take.
  int64_t largest_gradient;     // Planning makes each one, whether it is new or not.
  int64_t largest_whole;        // Larger logits have left too little room for recomputing.
  std::string folder;
  double flops_for_a_byte;  // In half precision, in the time that the link takes for one.
};

// What a plan has to know of an operator whose result or operand is in pieces.
struct Needs {
  int64_t workspace = 0;  // Of its gradient. Zero for any other operator.
  int64_t held = 0;       // From the head's product until its gradient has run.
  // Moves what is held off the device after all, if it can, and returns how much more workspace that takes.
  std::function<std::optional<int64_t>()> move_out{};
};

// What the budget leaves for the logits.
struct Room {
  int64_t now;
  int64_t while_planning, throughout;  // Guesses.
};

// Runs the call, if it is a head whose loss would not fit in the plain way. Otherwise returns nothing.
std::optional<Needs> run_head(const ops::Intercepted& call, const Heads& heads, c10::function_ref<Room()> find_room);

// For any other operator on such a tensor.
Needs needs_of(const at::Tensor& tensor);

// While it lives, this thread's work is charged to the account, and its heads keep to a budget, though no tape records
// them. That serves calls without gradients.
class Unrecorded final : ops::Interceptor {
 public:
  Unrecorded(const std::shared_ptr<pool::Account>& account, Heads heads)
      : meter(account->device(), meter::Meter::kOwnThread), heads_(std::move(heads)), charged_(account) {}

  meter::Meter meter;

 private:
  void intercept(const ops::Intercepted& call) override {
    if (!run_head(call, heads_, [&] { return Room{heads_.budget - meter.current(), heads_.budget, heads_.budget}; }))
      call.run();
  }

  const Heads heads_;
  pool::Scope charged_;
  ops::InterceptGuard intercepting_{this};
};

}  // namespace memkit::pieces
