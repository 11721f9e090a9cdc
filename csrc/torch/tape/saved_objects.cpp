#include "torch/tape/saved_objects.h"

#include "torch/autograd_nodes.h"
#include "torch/lazy/tensor.h"
#include "torch/locks.h"

namespace memkit::tape {

// A node is linked to its inputs' nodes before it saves anything, and nothing is linked to a new node yet.
bool is_saved_as_object(const at::Tensor& tensor) { return tensor.is_leaf() || compat::has_parent(*tensor.grad_fn()); }

bool SavedObject::is_rebound() const {
  return tensor.defined() && (lazy::storage_of(tensor).unsafeGetStorageImpl() != storage || Shape::of(tensor) != shape);
}

std::shared_ptr<SavedObject> SavedObjects::add(const at::Tensor& tensor) {
  for (const auto& known : held_)
    if (auto object = known.lock(); object && object->tensor.is_same(tensor) && !object->is_rebound()) return object;
  auto object = std::make_shared<SavedObject>(
      SavedObject{tensor, lazy::storage_of(tensor).unsafeGetStorageImpl(), Shape::of(tensor)});
  held_.push_back(object);
  return object;
}

void SavedObjects::release_dropped() {
  // A view holds its base, so letting one object go may leave another without an owner.
  for (bool has_released = true; has_released;) {
    std::vector<at::Tensor> dropped;  // They die after the loop, since that may run Python.
    std::erase_if(held_, [&](const auto& known) {
      const auto object = known.lock();
      if (!object) return true;
      if (!compat::has_no_other_owner(object->tensor)) return false;
      if (!object->is_rebound()) dropped.push_back(std::exchange(object->tensor, {}));
      return true;
    });
    has_released = !dropped.empty();
  }
}

}  // namespace memkit::tape
