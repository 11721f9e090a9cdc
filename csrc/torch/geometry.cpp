#include "torch/geometry.h"

#include <c10/core/Contiguity.h>
#include <c10/util/strides.h>

namespace memkit {

Geometry Geometry::of(const at::TensorBase& tensor) {
  return {c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()), tensor.storage_offset(),
          tensor.scalar_type()};
}

Geometry Geometry::contiguous(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return {c10::DimVector(sizes), c10::contiguous_strides(sizes), 0, dtype};
}

bool Geometry::is_contiguous() const { return c10::_compute_contiguous<int64_t>(sizes, strides, numel()); }

Range Geometry::footprint() const {
  if (numel() == 0) return {};
  int64_t last = offset;
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return {offset * itemsize(), (last + 1) * itemsize()};
}

at::Tensor Geometry::over(c10::Storage storage) const {
  c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace memkit
