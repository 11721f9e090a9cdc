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

struct Call {
  Place place;
  std::shared_ptr<const std::atomic<bool>> returned{};  // Null unless it is a module's forward or an optimizer's step.
};

// This thread's innermost call. Needs `locks::watchers`.
Call current_call();
// The module whose forward this thread is in, or 0.
Owner current_module();

void enter_module(Owner owner);
// Does nothing unless this thread is inside that module: a block may begin in the middle of a call.
void leave_module(Owner owner);

// Follows backward passes and optimizer steps on every thread. It adds nothing to the graph: a node belongs to the
// module that was running when its sequence number was drawn. `accumulated` hears of each leaf that has got a gradient.
void start_following(void (*accumulated)(const at::Tensor& leaf));
void stop_following();
// Of the nodes of backward passes that have been followed. It only grows.
uint64_t backward_nodes();

}  // namespace memkit::meter
