// A call on the tape: a captured call, and how its tensors lay in their storages.
#pragma once

#include "torch/geometry.h"
#include "torch/ops/captured_call.h"
#include "torch/writes/digest.h"

namespace memkit::tape {

// Everything about a dense tensor but its storage.
struct Shape {
  Geometry geometry;
  bool conj, neg;

  static Shape of(const at::Tensor& tensor) { return {Geometry::of(tensor), tensor.is_conj(), tensor.is_neg()}; }
  at::Tensor over(c10::Storage storage) const;
  // With no bytes behind it.
  at::Tensor hollow(c10::Device device) const;
  bool operator==(const Shape&) const = default;
};

// Whether a `Shape` and a storage are all there is to the tensor. An offloaded weight's storage will do.
bool is_dense(const at::Tensor& tensor);

struct Operand {
  ops::Position position;
  Shape shape;
  bool requires_grad;  // Some kernels compute more, or choose another algorithm, if it is set.
  int value;
  int result = -1;                         // The value that the call leaves in its storage, if it writes there.
  std::optional<writes::Digest> digest{};  // Of what it read, if that cannot be made again.
};

struct Call : ops::CapturedCall {
  using CapturedCall::CapturedCall;

  // The arguments with a tensor for each operand.
  ops::Arguments with(c10::ArrayRef<at::Tensor> tensors) const;
  // Takes a storage for each operand, and returns the operator's tensors.
  std::vector<at::Tensor> run_on(c10::ArrayRef<c10::Storage> storages) const;

  std::vector<Operand> operands;
};

}  // namespace memkit::tape
