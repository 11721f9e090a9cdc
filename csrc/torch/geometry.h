#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

namespace memkit {

// Bytes of a storage.
struct Range {
  size_t begin = 0, end = 0;

  size_t size() const { return empty() ? 0 : end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(Range other) const { return other.empty() || (begin <= other.begin && other.end <= end); }
  Range intersect(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range hull(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

// How a tensor lies in its storage.
struct Geometry {
  c10::DimVector sizes, strides;
  int64_t offset;
  c10::ScalarType dtype;

  static Geometry of(const at::TensorBase& tensor);
  static Geometry contiguous(c10::IntArrayRef sizes, c10::ScalarType dtype);

  int64_t numel() const { return c10::multiply_integers(sizes); }
  size_t itemsize() const { return c10::elementSize(dtype); }
  bool is_contiguous() const;
  Range footprint() const;
  // Elements [first, last) of a contiguous geometry, as one dimension.
  Geometry elements(int64_t first, int64_t last) const { return {{last - first}, {1}, offset + first, dtype}; }
  at::Tensor over(c10::Storage storage) const;
  bool operator==(const Geometry&) const = default;
};

}  // namespace memkit
