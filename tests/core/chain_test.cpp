// The oracle tries every sequence of actions in which a checkpoint stays until its backward, on a machine of its own.
#include "core/chain.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "check.h"

using namespace memkit::chain;

struct Machine {
  const std::vector<Stage>* stages;
  int64_t budget;
  int next_backward = int(stages->size()) - 1;
  std::vector<int64_t> held = std::vector<int64_t>(stages->size(), -1);  // The bytes that each stage has left, or -1.
  std::vector<int> way = std::vector<int>(stages->size(), -1);
  int droppable = -1;  // The stage whose output has just been made, and has not been used as a checkpoint.
  double cost = 0;

  int64_t bytes_before(int stage) const {
    int64_t sum = 0;
    for (int i = 0; i < stage; ++i) sum += std::max<int64_t>(held[i], 0);
    return sum;
  }

  bool apply(const Action& action) {
    const int index = action.stage;
    const Stage& stage = (*stages)[index];
    const bool first_sweep = next_backward == int(stages->size()) - 1;
    if (index > next_backward || (index > 0 && held[index - 1] < 0)) return false;
    if (action.act == Act::kBackward) {
      const Way& chosen = stage.ways[action.way];
      const bool ready = way[index] >= 0 ? way[index] == action.way : !chosen.needs_forward && !first_sweep;
      if (index != next_backward || !ready) return false;
      cost += chosen.backward_cost;
      --next_backward;
      way[index] = droppable = -1;
      held[index] = -1;
      const bool fits = bytes_before(index) + chosen.backward_need <= budget;
      if (index > 0 && way[index - 1] < 0) held[index - 1] = -1;
      return fits;
    }
    const bool saves = action.act == Act::kForwardSaving;
    if (std::any_of(held.begin() + index, held.end(), [](int64_t bytes) { return bytes >= 0; })) return false;
    if ((!saves && index == next_backward) || (action.act == Act::kForward && (index == 0 || droppable != index - 1)))
      return false;
    const Forward& forward = saves ? stage.ways[action.way].forward : stage.forward;
    const int64_t need = first_sweep ? forward.first_need : forward.later_need + (*stages)[next_backward].gradients;
    if (bytes_before(index) + need > budget) return false;
    cost += forward.cost;
    held[index] = saves ? stage.ways[action.way].saved : stage.output;
    way[index] = saves ? action.way : -1;
    droppable = saves ? -1 : index;
    if (action.act == Act::kForward) held[index - 1] = -1;
    return true;
  }
};

static double brute_force(const Machine& machine, double best = INFINITY) {
  if (machine.cost >= best) return best;
  if (machine.next_backward < 0) return machine.cost;
  for (int stage = 0; stage <= machine.next_backward; ++stage) {
    std::vector<Action> actions{{Act::kForward, stage, -1}, {Act::kCheckpoint, stage, -1}};
    for (int way = 0; way < int((*machine.stages)[stage].ways.size()); ++way)
      actions.insert(actions.begin(), {{Act::kBackward, stage, way}, {Act::kForwardSaving, stage, way}});
    for (const Action& action : actions)
      if (Machine next = machine; next.apply(action)) best = brute_force(next, best);
  }
  return best;
}

static double solved_cost(const std::vector<Stage>& stages, int64_t budget) {
  const auto actions = solve(stages, budget);
  if (!actions) return INFINITY;
  Machine machine{&stages, budget};
  for (const Action& action : *actions) CHECK(machine.apply(action));
  CHECK(machine.next_backward < 0);
  return machine.cost;
}

static std::vector<Stage> random_chain(std::mt19937& random, int count, int64_t unit) {
  auto up_to = [&](int64_t most) { return int64_t(random() % (most + 1)); };
  auto forward = [&](int64_t results) {
    return Forward{double(1 + up_to(9)), results + up_to(40 * unit), results + up_to(40 * unit)};
  };
  std::vector<Stage> stages;
  for (int index = 0; index < count; ++index) {
    const int64_t output = 1 + up_to(180 * unit);
    Stage stage{forward(output), output, up_to(40 * unit), {}};
    for (int way = 0, ways = 1 + up_to(1); way < ways; ++way) {
      const int64_t saved = output + up_to(150 * unit);
      stage.ways.push_back({forward(saved), saved, double(up_to(9)), saved + up_to(120 * unit), way == 0 || up_to(1)});
    }
    stages.push_back(stage);
  }
  return stages;
}

int main() {
  std::mt19937 random(1);
  int impossible = 0, nested = 0;
  // With one byte a slot nothing is rounded, and the solver must find the optimum itself.
  for (int round = 0; round < 300; ++round) {
    const auto stages = random_chain(random, 1 + round % 6, 1);
    const double cost = solved_cost(stages, kSlots);
    CHECK(cost == brute_force({&stages, kSlots}));
    impossible += std::isinf(cost);
    std::vector<int> runs(stages.size());
    for (const Action& action : solve(stages, kSlots).value_or(std::vector<Action>()))
      runs[action.stage] += action.act != Act::kBackward;
    nested += std::ranges::max(runs) > 2;
  }
  CHECK(impossible > 0 && impossible < 150 && nested > 0);

  // Rounding never breaks the budget, and loses at most a slot for each thing that is held.
  for (int round = 0; round < 100; ++round) {
    const int64_t unit = 1009, budget = kSlots * unit + 77;
    const auto stages = random_chain(random, 5, unit);
    const double cost = solved_cost(stages, budget);
    CHECK(cost >= brute_force({&stages, budget}) && cost <= brute_force({&stages, budget - 7 * (unit + 1)}));
  }
}
