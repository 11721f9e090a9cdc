// Computing any parts of any values of the deferred graph.
//
// It goes over the graph twice, without recursion: from the results back, to find which bytes of which values are
// needed, then forward, to compute just those. For a recipe, the caller holds the recipe lock.
#pragma once

#include <list>
#include <map>

#include "torch/lazy/replay.h"

namespace memkit::lazy {

class Evaluation {
 public:
  struct Wanted {
    ValuePtr value;
    Range range;
  };
  struct Options {
    Window destination{};  // For the first result.
    Range writable{};      // Of the destination. The rest of it holds other parts.
    bool may_cache = false, result_dies = false;
    // Each value forgets its step once that has run in its keeper's memory, so after a failure none runs twice.
    bool settles = false;
  };

  explicit Evaluation(c10::ArrayRef<Wanted> results);

  // What it reads of the bytes that the keeper has now, and whether it writes there.
  Range read_from(const Keeper& keeper) const;
  bool writes_to(const Keeper& keeper) const;
  // The most that it needs of any one value.
  size_t largest_part() const;
  // Whether it needs scratch memory, of which each part of the first result would need only its share.
  bool is_worth_tiling() const;

  // Once. Returns where the first result lies, which may be a keeper's memory, and so must not be written.
  Window run(const Options& options);

 private:
  // One range of one value.
  struct Task {
    ValuePtr value;
    Range needed;
    Range computed{};   // By the value's step.
    Range inherited{};  // From the previous value.
    Range room{};       // Its memory has this too, for the values that will be written over it.
    bool is_streamed = false;
    std::vector<Slice> slices{};
    std::vector<Task*> inputs{};
    size_t inputs_ordered = 0;
    int consumers = 0;
    bool is_ordered = false, in_destination = false;
    Window window{};
  };
  using Tasks = std::list<Task>;

  void require(const ValuePtr& value, Range range);
  void plan(Tasks& tasks);
  static void for_each_input(const Task& task, c10::function_ref<void(const ValuePtr&, Range)> visit);
  Task& task_of(const Value& value, Range range);
  std::vector<Task*> order();
  Window window_for(Task& task, const Options& options);
  void compute(Task& task, const Options& options);

  Wanted first_;
  std::map<uint64_t, Tasks> tasks_;  // By their values' ids, so each comes after its inputs.
  bool has_keepers_ = false, runs_in_place_ = false, has_whole_steps_ = false;
};

// Writes `range` of a recipe into `destination`, and perhaps more of what is `writable` there. Returns the size of the
// largest piece that had to be computed for it, as a measure of the work.
size_t evaluate(const ValuePtr& value, Range range, const Window& destination, Range writable, bool may_cache);

// Frees the results that were kept because they were asked for more than once.
void clear_cached_values();

}  // namespace memkit::lazy
