// Running one recorded step, or a part of it, under the conditions that it was recorded in.
#pragma once

#include <c10/util/FunctionRef.h>

#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// The first element of a contiguous geometry that the bytes touch, and the one after the last.
std::pair<int64_t, int64_t> elements_in(const Geometry& geometry, Range bytes);

// The least that `step` can compute to cover its share of `needed`.
Range part_to_compute(const Step& step, Range needed, bool sliceable);

// One call of a step's kernel.
struct Slice {
  Geometry target;
  c10::SmallVector<Geometry, 4> sources{};  // What it reads of each.
  std::optional<split::Tile> tile{};
};

// The calls that compute `part`.
std::vector<Slice> slices_of(const Step& step, Range part);

// Writes the slice to `target`. A step that makes a result returns that instead, and needs no target.
at::Tensor replay(const Step& step, const Slice& slice, c10::Device device, const Window& target,
                  c10::function_ref<const Window&(const Value&, Range)> window_of);

// If the step was recorded with another count of threads, `work` runs on a thread of its own. This one may be inside a
// parallel region, or in a forked child where its OpenMP team is gone.
at::Tensor with_its_threads(const Step& step, c10::function_ref<at::Tensor()> work);

}  // namespace memkit::lazy
