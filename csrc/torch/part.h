// A part of a tensor, and how it is packed when it is copied by itself.
#pragma once

#include "torch/geometry.h"

namespace memkit {

// A GPU's kernel may sum in an order that depends on its operands' addresses, modulo this.
inline constexpr int64_t kWidestLoadBytes = 16;

// Indices along one dimension.
struct Interval {
  int64_t first, count;

  int64_t end() const { return first + count; }
  bool operator==(const Interval&) const = default;
};

// An interval for each dimension.
using Box = c10::SmallVector<Interval, 5>;

Box all_of(const Geometry& geometry);

// Bytes of a storage that lie in runs of one length. When they are packed, each run follows the one before. A copy of
// a single run keeps its alignment, and one of several starts at an aligned address.
struct Runs {
  struct Repeat {
    size_t count, distance;
  };

  // One run, of any length.
  Runs(size_t offset = 0) : offset(offset) {}

  bool is_one() const { return repeats.empty(); }
  size_t count() const;
  // Calls `visit(offset in the storage, offset in the stretch, length)` for a stretch of the packed bytes.
  void for_each(Range packed, c10::function_ref<void(size_t, size_t, size_t)> visit) const;

  size_t offset, length = SIZE_MAX;
  c10::SmallVector<Repeat, 3> repeats{};  // The innermost comes first.
};

struct Part {
  Part(const Geometry& whole, Box box);

  size_t nbytes() const { return packed.footprint().size(); }

  Box box;
  Geometry place;   // In the whole's storage.
  Geometry packed;  // Its dimensions keep their order. An expanded one stays so, and so do the whole's own small gaps.
  Runs runs;
};

// The dimensions from the innermost outwards.
c10::DimVector dims_by_stride(const Geometry& geometry);
// Whether no two elements share memory, apart from those along an expanded dimension.
bool is_nested(const Geometry& geometry);
// The dense geometry of these sizes whose dimensions are in the order of `model`'s. None if that is not dense itself.
std::optional<Geometry> dense_like(const Geometry& model, c10::IntArrayRef sizes);
// An expanded tensor can be written only once along each dimension that repeats.
at::Tensor without_repeats(at::Tensor tensor);

}  // namespace memkit
