#include "core/residency.h"

#include <random>

#include "check.h"
#include "core/use_order.h"

using namespace memkit;

static void every_plan_fits_and_leaves_no_room_unused() {
  std::mt19937 random(0);
  for (int round = 0; round < 3000; ++round) {
    std::vector<WeightUse> weights(1 + random() % 12);
    size_t largest_need = 0;
    for (auto& weight : weights) {
      weight.size = 1 + random() % (1 << random() % 12);
      weight.need = weight.size + random() % 8;
      weight.uses = random() % 3;
      largest_need = std::max(largest_need, weight.need);
    }
    const size_t budget = largest_need + random() % 4000;
    const auto plan = plan_residency(weights, budget, random() % 3);
    size_t taken = plan.window;
    for (size_t i = 0; i < weights.size(); ++i) taken += plan.kept[i] ? weights[i].size : 0;
    CHECK(taken <= budget);
    for (size_t i = 0; i < weights.size(); ++i)
      CHECK(plan.kept[i] || (weights[i].need <= plan.window && taken + weights[i].size > budget));
  }
}

static void keeps_what_is_used_most_and_what_would_widen_the_window() {
  std::vector<WeightUse> weights(10, {10, 10, 1});
  weights[7].uses = 2;
  weights.push_back({100, 100, 1});
  const auto plan = plan_residency(weights, 130, 1);
  CHECK(plan.kept[7] && plan.kept[10] && plan.window == 20);
}

static void predicts_forward_and_backward_passes() {
  UseOrder order;
  const size_t step[] = {0, 1, 2, 3, 2, 1};
  for (size_t weight : step) CHECK(!order.note(weight));
  bool came_round = false;
  for (size_t weight : {0, 1, 2}) came_round |= order.note(weight);
  std::vector<size_t> coming;
  order.predict([&](size_t weight) { return coming.push_back(weight), coming.size() < 4; });
  CHECK(came_round && coming == std::vector<size_t>({3, 2, 1, 0}) && order.uses(5)[4] == 0);
}

int main() {
  every_plan_fits_and_leaves_no_room_unused();
  keeps_what_is_used_most_and_what_would_widen_the_window();
  predicts_forward_and_backward_passes();
}
