#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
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

// Whether two tensors have one shape, and their elements lie alike. The stride of a dimension of size 1 says nothing.
inline bool lie_alike(const at::TensorBase& a, const at::TensorBase& b) {
  if (a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim)
    if (a.size(dim) != 1 && a.stride(dim) != b.stride(dim)) return false;
  return true;
}

// Calls `visit(first, length)` for each stretch of `indices` in which they count up by one.
inline void for_each_run(c10::IntArrayRef indices, c10::function_ref<void(int64_t, int64_t)> visit,
                         int64_t longest = INT64_MAX) {
  const int64_t count = indices.size();
  for (int64_t first = 0, length; first < count; first += length) {
    for (length = 1; length < std::min(longest, count - first) && indices[first + length] == indices[first] + length;)
      ++length;
    visit(first, length);
  }
}

}  // namespace memkit
