#include "torch/pinned/stack.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/stack.h>

#include "torch/pinned/host_allocator.h"

namespace memkit::pinned {

std::optional<at::Tensor> stack(const std::vector<at::Tensor>& samples) {
  const auto& first = samples.at(0);
  if (!first.is_cpu() || first.layout() != c10::kStrided || first.is_nested() || first.is_quantized() ||
      first.suggest_memory_format() != c10::MemoryFormat::Contiguous)
    return std::nullopt;
  for (const auto& sample : samples) {
    if (sample.key_set() != first.key_set() || sample.dtype() != first.dtype() || sample.requires_grad() ||
        sample.sizes() != first.sizes())
      return std::nullopt;
  }
  c10::DimVector sizes{static_cast<int64_t>(samples.size())};
  sizes.append(first.sizes().begin(), first.sizes().end());
  at::Tensor batch = at::detail::empty_generic(sizes, role_allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                               first.scalar_type(), std::nullopt);
  return at::stack_out(batch, samples);
}

}  // namespace memkit::pinned
