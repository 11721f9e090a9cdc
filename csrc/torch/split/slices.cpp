#include "torch/split/slices.h"

namespace memkit::split {
namespace {

bool has_large_gaps(const Tile& tile) {
  return std::ranges::any_of(tile.operands, [](const Part& part) {
    return part.place.footprint().size() > 2 * part.place.numel() * part.place.itemsize();
  });
}

}  // namespace

Slices::Slices(Split split, int64_t numel) : split_(std::move(split)), numel_(numel) {
  split_.arguments = ops::copy_arguments(split_.arguments);
  for (auto& operand : split_.operands) {
    ops::put(split_.arguments, operand.position, at::Tensor());
    operand.tensor.reset(), operand.geometry.offset = 0;
  }
  for (const auto& axis : split_.axes) {
    if (axis.results[0].dim != std::ssize(strides_) || axis.results[0].scale != 1 || axis.margin) break;
    strides_.push_back(numel /= axis.length);
  }
}

Interval Slices::widened(Interval elements) const {
  if (strides_.empty()) return {0, numel_};
  // Where dimensions are merged into rows, their multiple keeps the rows' alignment.
  const int64_t unit = strides_.back() * (split_.merges_dims ? split_.axes[0].multiple : 1);
  const int64_t first = elements.first / unit * unit;
  return {first, std::min((elements.end() + unit - 1) / unit * unit, numel_) - first};
}

Tile Slices::tile_at(int64_t element, size_t cut, int64_t count) const {
  std::vector<Interval> intervals;
  for (const auto& axis : split_.axes) {
    const size_t index = intervals.size();
    const bool is_whole = index > cut || index >= strides_.size();
    intervals.push_back(is_whole ? Interval{0, axis.length}
                                 : Interval{element / strides_[index] % axis.length, index == cut ? count : 1});
  }
  return split_.tile(intervals);
}

std::vector<Slices::Slice> Slices::cover(Interval elements) const {
  if (strides_.empty()) return {{tile_at(0, 0, 0), elements}};
  std::vector<Slice> slices;
  for (int64_t at = elements.first; at < elements.end(); at = slices.back().elements.end()) {
    for (size_t axis = 0;; ++axis) {
      const int64_t stride = strides_[axis], length = split_.axes[axis].length;
      int64_t count = at % stride ? 0 : std::min((elements.end() - at) / stride, length - at / stride % length);
      if (count == 0) continue;
      auto tile = tile_at(at, axis, count);
      if (count > 1 && has_large_gaps(tile)) tile = tile_at(at, axis, count = 1);
      if (has_large_gaps(tile) && axis + 2 < strides_.size()) continue;
      slices.push_back({std::move(tile), {at, count * stride}});
      break;
    }
  }
  return slices;
}

}  // namespace memkit::split
