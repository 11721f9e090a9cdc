// One intercepted call of an operator.
#pragma once

#include "torch/lazy/rules.h"
#include "torch/lazy/tensor.h"

namespace memkit::lazy {

struct Operand {
  Position position;
  at::Tensor tensor;
  bool written;

  bool is_managed() const { return lazy::is_managed(tensor); }
  bool has_recipe() const { return LazyStorage::of(tensor) && !is_managed(); }

  // The storage if it is without bytes at this moment. Needs the recipe lock.
  LazyStorage* lazy() const {
    auto* storage = LazyStorage::of(tensor);
    return storage && !storage->has_bytes() ? storage : nullptr;
  }
};

struct Call {
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  const c10::OperatorHandle& op;
  const Kind kind;
  const c10::DispatchKeySet keys;  // Those below ours.
  torch::jit::Stack& stack;
  c10::SmallVector<Operand, 4> operands;

  c10::ArrayRef<c10::IValue> arguments() const { return ops::arguments_of(op, stack); }
  const c10::IValue& argument(const char* name) const { return arguments()[*op.schema().argumentIndexWithName(name)]; }
  // The one tensor that it writes, if there is exactly one.
  const Operand* target() const;
  // Whether it replaces every byte of a lazy storage and reads none of them.
  bool overwrites_whole_storage() const;
  // Whether no subclass, transform, tracer or special layout is involved.
  bool is_on_ordinary_tensors() const;
  bool is_under_dispatch_mode() const { return keys.has(c10::DispatchKey::Python); }
  // Whether autograd would record it, backward or forward. Then it cannot be answered from up here.
  bool autograd_is_watching() const;
  static bool may_write(const at::Tensor& tensor) { return !tensor.is_inference() || c10::InferenceMode::is_enabled(); }

  // Passes the call on. What the operator calls in turn is intercepted too.
  void pass_on() const { op.redispatchBoxed(keys, &stack); }
  // Passes the call on, with real tensors for whatever the operator allocates.
  void run() const;
  // The same, but below autograd `kernel` takes the place of the operator's own.
  void run_with(ops::Substitute::Kernel kernel, bool gives_way = false) const;
  // Whether the provider of one of its operands has carried it out.
  bool is_taken_over() const;
  // Runs `body` while each offloaded operand has its bytes from its provider.
  void with_offloaded_operands(c10::function_ref<void()> body) const;
  // After the call: guards those of its results that are views of a lazy storage.
  void guard_results() const;
  // Ends the call with this result, without running it.
  void answer(c10::IValue result) const;
  void answer_in_place(const at::Tensor& written) const;
};

}  // namespace memkit::lazy
