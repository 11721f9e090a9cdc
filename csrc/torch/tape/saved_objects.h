// Following `x.data = ...` on a tensor that autograd has saved.
//
// Plain autograd keeps the very tensor object of an operator's input, so its backward pass sees whatever that object
// has been bound to since. A slot stands only for a storage. So the object is held beside the slot for as long as the
// program could rebind it, and is let go once the program has dropped it unchanged.
#pragma once

#include "torch/tape/call.h"

namespace memkit::tape {

// False for a differentiable result of the node that saves it, of which autograd keeps only the data.
bool is_saved_as_object(const at::Tensor& tensor);

struct SavedObject {
  bool is_rebound() const;

  at::Tensor tensor;  // Undefined once the program has dropped it.
  const c10::StorageImpl* storage;
  Shape shape;
};

// The saved tensors own the objects. If the pass did, they would keep it alive through their own autograd nodes.
class SavedObjects {
 public:
  std::shared_ptr<SavedObject> add(const at::Tensor& tensor);
  // Before anyone asks which storages the program holds.
  void release_dropped();

 private:
  std::vector<std::weak_ptr<SavedObject>> held_;
};

}  // namespace memkit::tape
