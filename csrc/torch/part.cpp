#include "torch/part.h"

#include <numeric>

namespace memkit {
namespace {

// Reading across a smaller gap is quicker than beginning another run.
constexpr int64_t kLargestGapBytes = 4096;

}  // namespace

Box all_of(const Geometry& geometry) {
  Box box;
  for (int64_t size : geometry.sizes) box.push_back({0, size});
  return box;
}

size_t Runs::count() const {
  size_t product = 1;
  for (const auto& repeat : repeats) product *= repeat.count;
  return product;
}

void Runs::for_each(Range packed, c10::function_ref<void(size_t, size_t, size_t)> visit) const {
  for (size_t at = packed.begin, size; at < packed.end; at += size) {
    size_t place = offset + at % length, run = at / length;
    for (const auto& [count, distance] : repeats) place += run % count * distance, run /= count;
    size = std::min(length - at % length, packed.end - at);
    visit(place, at - packed.begin, size);
  }
}

Part::Part(const Geometry& whole, Box intervals) : box(std::move(intervals)), place(whole), packed(whole) {
  for (size_t dim = 0; dim < box.size(); ++dim) {
    place.sizes[dim] = packed.sizes[dim] = box[dim].count;
    place.offset += box[dim].first * whole.strides[dim];
  }
  const int64_t itemsize = whole.itemsize();
  packed.offset = 0, runs.offset = place.offset * itemsize;
  if (place.numel() == 0) return;
  int64_t extent = 1;  // Of the packed dimensions so far.
  bool is_cut = false;
  for (int64_t dim : dims_by_stride(whole)) {
    const int64_t count = box[dim].count, stride = whole.strides[dim];
    if (stride == 0) continue;
    const bool goes_on = runs.is_one() && (stride - extent) * itemsize <= (is_cut ? 0 : kLargestGapBytes);
    if (count > 1 && !goes_on) {
      if (runs.is_one()) runs.length = extent * itemsize;
      runs.repeats.push_back({size_t(count), size_t(stride * itemsize)});
    }
    if (!goes_on && (is_cut || !runs.is_one())) packed.strides[dim] = extent;
    extent += (count - 1) * packed.strides[dim];
    is_cut |= count < whole.sizes[dim];
  }
}

c10::DimVector dims_by_stride(const Geometry& geometry) {
  c10::DimVector dims(geometry.sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  // A dimension of size 1 has the stride of the next one outside it.
  std::ranges::sort(dims, {},
                    [&](int64_t dim) { return std::tuple(geometry.strides[dim], geometry.sizes[dim] > 1, -dim); });
  return dims;
}

bool is_nested(const Geometry& geometry) {
  int64_t extent = 1;
  for (int64_t dim : dims_by_stride(geometry)) {
    const int64_t size = geometry.sizes[dim], stride = geometry.strides[dim];
    if (size > 1 && stride > 0 && stride < extent) return false;
    extent += (size - 1) * stride;
  }
  return true;
}

std::optional<Geometry> dense_like(const Geometry& model, c10::IntArrayRef sizes) {
  if (model.sizes.size() != sizes.size()) return std::nullopt;
  Geometry dense{c10::DimVector(sizes), model.strides, 0, model.dtype};
  int64_t in_model = 1, stride = 1;
  for (int64_t dim : dims_by_stride(model)) {
    if (model.strides[dim] != in_model) return std::nullopt;
    dense.strides[dim] = stride;
    in_model *= model.sizes[dim], stride *= sizes[dim];
  }
  return dense;
}

at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  return tensor;
}

}  // namespace memkit
