#include "torch/lazy/pinned_factories.h"

#include "torch/lazy/tensor.h"
#include "torch/modes.h"

namespace memkit::lazy {

bool is_served_by_role(const c10::OperatorHandle& op) {
  const auto& name = op.operator_name().name;
  if (name == "aten::pin_memory" || name == "aten::_pin_memory" || name == "aten::lift_fresh") return true;
  return op.schema().argumentIndexWithName("pin_memory") && name != "aten::to" && name != "aten::_to_copy";
}

void move_to_role_allocator(const c10::IValue& result) {
  if (!result.isTensor() || !ops::is_ordinary(result.toTensor().key_set()) || LazyStorage::of(result.toTensor()))
    return;
  const auto& storage = result.toTensor().storage();
  // Memory with no allocator is NumPy's, and the tensor must go on sharing it.
  if (storage.allocator() != c10::GetAllocator(c10::kCPU) || storage.use_count() > 1) return;
  storage.set_data_ptr_noswap(current_modes.host_allocator->clone(storage.data(), storage.nbytes()));
  storage.unsafeGetStorageImpl()->set_allocator(current_modes.host_allocator);
}

}  // namespace memkit::lazy
