#pragma once

#include <c10/core/alignment.h>

#include "core/stable_file.h"
#include "torch/lazy/tensor.h"
#include "torch/modes.h"

namespace memkit::files {

// A lazy CPU tensor whose storage is `nbytes` of the file, aligned as they would be in a mapping of it.
inline at::Tensor tensor_in_file(std::shared_ptr<StableFile> file, int64_t offset, size_t nbytes,
                                 const Geometry& geometry) {
  TORCH_CHECK(geometry.footprint().end <= nbytes, "a stored tensor reaches past the end of its storage.");
  install_kernels();
  auto value = std::make_shared<lazy::Value>(nbytes, c10::kCPU);
  value->file = std::move(file);
  value->file_offset = offset;
  value->misalignment = offset % c10::gAlignment;
  return lazy::make_lazy_tensor(geometry, std::move(value));
}

}  // namespace memkit::files
