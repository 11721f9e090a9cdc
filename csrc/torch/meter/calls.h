// What each thread is in the middle of: a module's forward, a node of a backward pass, or an optimizer's step.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>

namespace memkit::meter {

using Owner = uint32_t;  // A module, by the number that Python gave it. 0 is none.

enum class Phase : uint8_t { kOutside, kForward, kBackward, kStep };

struct Place {
  Owner owner = 0;
  Phase phase = Phase::kOutside;

  bool operator==(const Place&) const = default;
};

struct OpenCall {
  const Place place;
  std::atomic<bool> returned = false;
};

// This thread's innermost call, or null. Takes no lock.
const std::shared_ptr<OpenCall>& current_call();
inline Place current_place() { return current_call() ? current_call()->place : Place{}; }

void enter_module(Owner owner);
// Does nothing unless this thread is inside that module: a block may begin in the middle of a call.
void leave_module(Owner owner);

// Follows backward passes and optimizer steps on every thread. It adds nothing to the graph: a node belongs to the
// module that was running when its sequence number was drawn. `accumulated` hears of each leaf that has got a gradient.
void start_following(void (*accumulated)(const at::Tensor& leaf));
void stop_following();

}  // namespace memkit::meter
