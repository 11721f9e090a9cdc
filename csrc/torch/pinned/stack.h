#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace memkit::pinned {

// `torch.stack(samples)`, written straight into the pool. Nothing unless the samples are plain, alike, and such that
// torch's own result would be contiguous too.
std::optional<at::Tensor> stack(const std::vector<at::Tensor>& samples);

}  // namespace memkit::pinned
