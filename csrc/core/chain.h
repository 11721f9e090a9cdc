// The optimal way to checkpoint a chain: Rotor's dynamic program (Herrmann, Beaumont, Eyraud-Dubois, Hermann, Joly and
// Shilova, "Optimal checkpointing for heterogeneous chains", hal-02352969).
//
// Rotor has one way to run a stage for its backward pass, which saves everything. Here a stage may have several, each
// saving a different part. With one way for each stage, the two are the same.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace memkit::chain {

inline constexpr int kSlots = 500;

// Memory is in bytes. What a run needs includes its results and temporaries, and leaves out its input.
struct Forward {
  double cost;
  int64_t first_need;  // In the first sweep, when the program holds tensors of its own.
  int64_t later_need;  // In a recomputation.
};

struct Way {
  Forward forward;
  int64_t saved;  // Held from the forward to the backward, the output included.
  double backward_cost;
  int64_t backward_need;  // With what was saved, and all gradients.
  bool needs_forward;     // If not, it makes all that it needs from the input.
};

struct Stage {
  Forward forward;  // Saving nothing.
  int64_t output;
  int64_t gradients;  // Live when this stage's backward is the next one.
  std::vector<Way> ways;
};

enum class Act {
  kForward,        // Drops its input.
  kCheckpoint,     // Keeps its input.
  kForwardSaving,  // Keeps its input, and what the way saves.
  kBackward,
};

struct Action {
  Act act;
  int stage, way;
};

// The cheapest schedule within `budget`, if there is one. Sizes are rounded up to a `kSlots`th of the budget.
std::optional<std::vector<Action>> solve(const std::vector<Stage>& stages, int64_t budget);

}  // namespace memkit::chain
