#include "torch/tape/call.h"

#include "torch/lazy/tensor.h"
#include "torch/modes.h"
#include "torch/writes/watch.h"

namespace memkit::tape {

at::Tensor Shape::over(c10::Storage storage) const {
  auto tensor = lazy::guarded_if_lazy(geometry.over(std::move(storage)));
  tensor._set_conj(conj);
  tensor._set_neg(neg);
  return tensor;
}

at::Tensor Shape::hollow(c10::Device device) const {
  return over(c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device)));
}

bool is_dense(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kFlags({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  return ops::is_ordinary(tensor.key_set() - kFlags) && !tensor.is_meta() &&
         (!lazy::LazyStorage::of(tensor) || lazy::is_offloaded(tensor));
}

ops::Arguments Call::with(c10::ArrayRef<at::Tensor> tensors) const {
  auto stack = ops::copy_arguments(arguments);
  for (size_t i = 0; i < operands.size(); ++i) ops::put(stack, operands[i].position, tensors[i]);
  return stack;
}

std::vector<at::Tensor> Call::run_on(c10::ArrayRef<c10::Storage> storages) const {
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < operands.size(); ++i) {
    tensors.push_back(operands[i].shape.over(storages[i]));
    if (operands[i].requires_grad) tensors.back().set_requires_grad(true);
  }
  auto stack = with(tensors);
  writes::Pause only_read;
  for (const auto& storage : storages) only_read.add(storage);

  ModesGuard eager({});
  ops::InterceptGuard unrecorded(nullptr);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  run(stack);
  std::vector<at::Tensor> results;
  ops::for_each_tensor(stack, [&](const at::Tensor& result, ops::Position) { results.push_back(result); });
  return results;
}

}  // namespace memkit::tape
