#include "core/chain.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace memkit::chain {
namespace {

constexpr float kImpossible = std::numeric_limits<float>::infinity();

// best[i] = min(best[i], cost + a[i] + b[i]). This loop is nearly all of the time, and -O2 leaves it scalar.
void lower(float* best, float cost, const float* a, const float* b, int count) {
  using Lanes = float __attribute__((vector_size(16), aligned(4), may_alias));
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    const Lanes sum = cost + *reinterpret_cast<const Lanes*>(a + i) + *reinterpret_cast<const Lanes*>(b + i);
    auto& lanes = *reinterpret_cast<Lanes*>(best + i);
    lanes = sum < lanes ? sum : lanes;
  }
  for (; i < count; ++i) best[i] = std::min(best[i], cost + a[i] + b[i]);
}

// One way to begin stages [first, last]: at `cost`, with at least `need` slots. Stages from `next` on are then solved
// with `held` slots fewer. Saving runs that stage's backward last; otherwise stages before `next` are solved again.
struct Opening {
  int way;  // Or -1 to checkpoint.
  int next, need, held;
  float cost;
};

class Solver {
 public:
  Solver(const std::vector<Stage>& stages, int64_t budget)
      : stages_(stages), count_(stages.size()), budget_(budget), table_(row_index(0, count_), kImpossible) {
    for (int last = 0; last < count_; ++last) {
      for (int first = last; first >= 0; --first) {
        float* best = &table_[row_index(first, last)];
        for_each_opening(first, last, [&](const Opening& o) {
          lower(best + o.need, o.cost, costs(o.next, last) + o.need - o.held, again(first, o) + o.need,
                kSlots + 1 - o.need);
        });
      }
    }
  }

  bool fits() const { return costs(0, count_ - 1)[kSlots] < kImpossible; }

  void write(int first, int last, int free, std::vector<Action>& actions) const {
    if (first > last) return;
    Opening best{};
    float lowest = kImpossible;
    for_each_opening(first, last, [&](const Opening& o) {
      if (o.need > free) return;
      const float cost = o.cost + costs(o.next, last)[free - o.held] + again(first, o)[free];
      if (cost < lowest) best = o, lowest = cost;
    });
    if (best.way >= 0) {
      if (runs_forward(first, last, stages_[first].ways[best.way]))
        actions.push_back({Act::kForwardSaving, first, best.way});
      write(first + 1, last, free - best.held, actions);
      actions.push_back({Act::kBackward, first, best.way});
      return;
    }
    for (int stage = first; stage < best.next; ++stage)
      actions.push_back({stage == first ? Act::kCheckpoint : Act::kForward, stage, -1});
    write(best.next, last, free - best.held, actions);
    write(first, best.next - 1, free, actions);
  }

 private:
  static size_t row_index(int first, int last) { return (size_t(last) * (last + 1) / 2 + first) * (kSlots + 1); }

  // The least cost of stages [first, last], from their input to their gradient, for each number of free slots.
  const float* costs(int first, int last) const { return first > last ? kNothing : &table_[row_index(first, last)]; }
  const float* again(int first, const Opening& o) const { return o.way >= 0 ? kNothing : costs(first, o.next - 1); }

  int slots(int64_t bytes) const {
    if (bytes > budget_) return kSlots + 1;
    return bytes <= 0 ? 0 : (__int128(bytes) * kSlots + budget_ - 1) / budget_;
  }

  int64_t need(const Forward& forward, int last) const {
    return last == count_ - 1 ? forward.first_need : forward.later_need + stages_[last].gradients;
  }

  bool runs_forward(int first, int last, const Way& way) const {
    return way.needs_forward || first < last || last == count_ - 1;
  }

  template <class Visit>
  void for_each_opening(int first, int last, Visit visit) const {
    const auto& ways = stages_[first].ways;
    for (int index = 0; index < int(ways.size()); ++index) {
      const Way& way = ways[index];
      const bool runs = runs_forward(first, last, way);
      const int held = runs ? slots(way.saved) : 0;
      const int most = std::max({held, runs ? slots(need(way.forward, last)) : 0, slots(way.backward_need)});
      if (most <= kSlots)
        visit(Opening{index, first + 1, most, held, float(way.backward_cost + runs * way.forward.cost)});
    }
    int64_t most = 0, input = 0;
    double cost = 0;
    for (int next = first + 1; next <= last; ++next) {
      const Stage& stage = stages_[next - 1];
      most = std::max({most, input + need(stage.forward, last), stage.output});
      if (most > budget_) return;
      input = stage.output;
      cost += stage.forward.cost;
      visit(Opening{-1, next, slots(most), slots(stage.output), float(cost)});
    }
  }

  static constexpr float kNothing[kSlots + 1] = {};
  const std::vector<Stage>& stages_;
  const int count_;
  const int64_t budget_;
  std::vector<float> table_;
};

}  // namespace

std::optional<std::vector<Action>> solve(const std::vector<Stage>& stages, int64_t budget) {
  const Solver solver(stages, budget);
  if (!solver.fits()) return std::nullopt;
  std::vector<Action> actions;
  solver.write(0, int(stages.size()) - 1, kSlots, actions);
  return actions;
}

}  // namespace memkit::chain
