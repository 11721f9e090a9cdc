// Any run of a result's elements, as tiles of its split. The deferred graph computes a part of a step that way.
#pragma once

#include "torch/split/split.h"

namespace memkit::split {

class Slices {
 public:
  struct Slice {
    Tile tile;  // Each part's place counts from its operand's first element.
    Interval elements;
  };

  // For a split with one contiguous result of `numel` elements. It keeps none of the operands.
  Slices(Split split, int64_t numel);

  // The least run around these elements that can be computed alone.
  Interval widened(Interval elements) const;
  // The tiles of such a run, in order. None reads across a gap that is larger than what it wants.
  std::vector<Slice> cover(Interval elements) const;

  const Split& split() const { return split_; }

 private:
  Tile tile_at(int64_t element, size_t axis, int64_t count) const;

  Split split_;
  int64_t numel_;
  c10::DimVector strides_;  // In the result, of the first axes: those that cut its outer dimensions in order.
};

}  // namespace memkit::split
