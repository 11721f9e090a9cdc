// How operators reach lazy tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace memkit::lazy {

// The kernel at the key of lazy tensors.
void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// Torch turns that key off while a subclass handles an operator, so the tensors inside the subclass would be asked for
// their addresses. While one of these lives, their operators are caught before the kernels instead. It needs the GIL.
class SeeingInsideSubclasses {
 public:
  SeeingInsideSubclasses();
  SeeingInsideSubclasses(const SeeingInsideSubclasses&) = delete;
  ~SeeingInsideSubclasses();
};

}  // namespace memkit::lazy
