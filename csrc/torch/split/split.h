// How an operator's call can be cut into tiles: along which axes, what each tile reads, and why it has the whole's
// bits.
//
// No axis is one that the operator sums over. A rule looks at shapes and plain arguments, and never at bytes.
//
//   draft.h       what the rules are written with, and the choice of an operator's rule
//   elements.cpp  pointwise operators, and those that only move elements
//   rows.cpp      softmax, reductions, norms and losses
//   products.cpp  matrix products and attention
//   images.cpp    convolutions, pooling and upsampling
//   loops.h       where a CPU's pointwise kernel has vector code, and where it has scalar code
//   tiling.h      choosing the tiles
//   slices.h      the tiles of any run of the result
#pragma once

#include <functional>

#include "torch/ops/arguments.h"
#include "torch/part.h"

namespace memkit::split {

// The first index of each tile along an axis, and then the axis's length.
using Borders = std::vector<int64_t>;

// A tensor among the arguments that has a dimension at least. Any other stays among the arguments as it is.
struct Operand {
  ops::Position position;
  at::Tensor tensor;
  Geometry geometry;  // As the axes see it, which may be with its dimensions merged.
  bool reads = true, writes = false;

  // For a proof's numbers. Along this dimension they come in pairs, of which the second has the factor `sign`.
  std::optional<int64_t> paired_dim{};
  int sign = 1;
  bool is_positive = false;
};

// An operand or a result has `scale` indices along `dim` for each one of an axis.
struct Cut {
  size_t tensor;
  int64_t dim, scale = 1;
};

struct Axis {
  int64_t length, multiple;
  std::vector<Cut> operands, results;  // Each tile has all of any other.

  // The rest are optional.
  std::function<void(Interval, std::vector<Box>&)> reach{};  // Sets what it reads of operands that follow no `Cut`.
  std::function<int64_t(Interval)> margin{};  // How many indices its results have before the wanted ones.
  std::function<void(Interval, ops::Arguments&)> rewrite{};  // Adapts the call, which has the tile's tensors by then.
  std::function<Borders(int64_t)> borders{};  // For tiles of at most this length, in the place of `multiple`.
};

struct Tile {
  std::vector<Interval> intervals;  // For each axis.
  std::vector<Part> operands;
};

struct Split {
  // None if the operator has no rule, or the call is irregular. A backward kernel that sums over another axis for each
  // result has several, of which each makes some of the results.
  static std::vector<Split> of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  // By how much its results can well exceed its operands. It is quick, and 0 if the operator has no rule.
  static int64_t most_growth(const c10::OperatorHandle& op);

  c10::Device device() const { return operands[0].tensor.device(); }
  bool makes(size_t result) const { return only_results.empty() || std::ranges::count(only_results, result); }
  // Whether it is pointwise, and all its tensors are one run of elements.
  bool is_flat() const { return merges_dims && axes[0].borders; }
  // Whether its tiles may begin and end at any index.
  bool is_exact_anywhere() const { return !needs_proof && !allows && !has_tails; }
  // Whether a proof would show another order of summing in only a few results, since they are rounded to a narrow type.
  bool hides_order() const;
  Tile tile(c10::ArrayRef<Interval> intervals) const;
  // The call of one tile, with a tensor for each operand.
  ops::Arguments call_of(const Tile& tile, c10::ArrayRef<at::Tensor> tensors) const;
  // Makes a tile's call of one that has the tile's tensors, and otherwise the whole's arguments.
  void adapt(const Tile& tile, ops::Arguments& call) const;
  // The whole call, on other tensors. Those without dimensions get values that hide no difference.
  ops::Arguments trial_call(c10::ArrayRef<at::Tensor> tensors) const;
  // Sets `result` from a call on a miniature, where the rule asks for that. False if that call fails, or leaves a
  // doubt.
  bool foresee_result();

  c10::OperatorHandle op;
  ops::Arguments arguments;
  std::vector<Operand> operands{};
  std::vector<Axis> axes{};            // The first changes slowest.
  std::vector<size_t> only_results{};  // Those that it asks for in `output_mask`.

  bool needs_proof = true;                                  // Or else it is exact by construction.
  std::function<bool(const Split&, const Tile&)> allows{};  // If it is exact, or quick, for only some tiles.
  bool has_tails = false;    // Whether scalar code, which ends its loops, may give other bits than its vector code.
  bool rounds_once = false;  // Then all its code gives the same bits, but for those of a NaN.
  int64_t index_bound = 2;   // A proof's integers stay below it.

  // What it costs.
  int64_t result_bytes = 0;
  int64_t workspace_factor = 0;  // So many times a tile's operands and results.
  enum { kOnce, kAFewTimes, kOften } reads_each_element = kAFewTimes;

  // Where a tile cannot tell how the whole's one result lies, and no proof does.
  std::optional<c10::DimVector> result_sizes{};
  std::optional<Geometry> result{};
  bool merges_dims = false;  // Then the result must lie as the operands do.
};

}  // namespace memkit::split
