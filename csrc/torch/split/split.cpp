#include "torch/split/split.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "torch/ops/bare_kernels.h"

namespace memkit::split {
namespace {

// At most two elements a dimension, in the same order and with gaps in the same places.
std::optional<Geometry> miniature_of(const Geometry& whole) {
  Geometry small{whole.sizes, whole.strides, 0, whole.dtype};
  int64_t extent = 1, stride = 1;
  for (int64_t dim : dims_by_stride(whole)) {
    small.sizes[dim] = std::min<int64_t>(whole.sizes[dim], 2);
    if (whole.strides[dim] == 0) continue;
    if (whole.strides[dim] < extent) return std::nullopt;
    small.strides[dim] = whole.strides[dim] > extent ? 2 * stride : stride;
    extent = whole.strides[dim] * whole.sizes[dim], stride = small.strides[dim] * small.sizes[dim];
  }
  return small;
}

bool has_the_order_of(const Geometry& result, const at::Tensor& operand) {
  for (int64_t dim = 0; dim < operand.dim(); ++dim)
    if (operand.size(dim) > 1 && operand.stride(dim) != result.strides[dim]) return false;
  return true;
}

}  // namespace

bool Split::hides_order() const {
  auto is_narrow = [](const Operand& each) { return c10::isReducedFloatingType(each.geometry.dtype); };
  return needs_proof && reads_each_element != kOnce && std::ranges::any_of(operands, is_narrow) &&
         !std::ranges::count(operands, -1, &Operand::sign);
}

Tile Split::tile(c10::ArrayRef<Interval> intervals) const {
  std::vector<Box> boxes;
  for (const auto& operand : operands) boxes.push_back(all_of(operand.geometry));
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const auto [first, count] = intervals[axis];
    if (count == axes[axis].length) continue;
    for (const auto& [operand, dim, scale] : axes[axis].operands) boxes[operand][dim] = {first * scale, count * scale};
    if (axes[axis].reach) axes[axis].reach(intervals[axis], boxes);
  }
  Tile tile{{intervals.begin(), intervals.end()}, {}};
  for (size_t i = 0; i < operands.size(); ++i) tile.operands.emplace_back(operands[i].geometry, std::move(boxes[i]));
  return tile;
}

ops::Arguments Split::call_of(const Tile& tile, c10::ArrayRef<at::Tensor> tensors) const {
  auto call = ops::copy_arguments(arguments);
  for (size_t i = 0; i < operands.size(); ++i) ops::put(call, operands[i].position, tensors[i]);
  adapt(tile, call);
  return call;
}

void Split::adapt(const Tile& tile, ops::Arguments& call) const {
  if (merges_dims)
    if (const auto dim = op.schema().argumentIndexWithName("dim")) call[*dim] = -1;
  if (!only_results.empty()) {
    auto mask = call[*op.schema().argumentIndexWithName("output_mask")].toBoolList();
    for (size_t i = 0; i < mask.size(); ++i) mask.set(i, makes(i));
  }
  for (size_t axis = 0; axis < axes.size(); ++axis)
    if (axes[axis].rewrite && tile.intervals[axis].count < axes[axis].length)
      axes[axis].rewrite(tile.intervals[axis], call);
}

ops::Arguments Split::trial_call(c10::ArrayRef<at::Tensor> tensors) const {
  auto call = ops::copy_arguments(arguments);
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position position) {
    if (tensor.dim() == 0 && !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      ops::put(call, position, at::full({}, 1.3, tensor.options()));
  });
  for (size_t i = 0; i < operands.size(); ++i) ops::put(call, operands[i].position, tensors[i]);
  return call;
}

bool Split::foresee_result() try {
  if (!result_sizes) return true;
  ops::BareKernels bare;
  std::vector<at::Tensor> tensors;
  for (const auto& operand : operands) {
    const auto small = miniature_of(Geometry::of(operand.tensor));
    if (!small) return false;
    const int64_t elements = small->footprint().end / small->itemsize();
    tensors.push_back(small->over(at::full({elements}, 1, operand.tensor.options()).storage()));
  }
  auto stack = trial_call(tensors);
  op.callBoxed(stack);
  if (op.schema().is_mutable()) return true;
  const auto& small = stack[0].toTensor();
  result = dense_like(Geometry::of(small), *result_sizes);
  return result && small.device() == device() && (!merges_dims || has_the_order_of(*result, operands[0].tensor));
} catch (const c10::Error&) {
  return false;  // The whole call raises it again, with the true sizes in its message.
}

}  // namespace memkit::split
