#include "torch/lazy/recipe.h"

#include <atomic>

#include "torch/modes.h"

namespace memkit::lazy {

Arguments copy_arguments(c10::ArrayRef<c10::IValue> arguments) {
  Arguments copy(arguments.begin(), arguments.end());
  for (auto& argument : copy)
    if (argument.isList()) argument = argument.toList().copy();
  return copy;
}

void put(Arguments& arguments, Position position, at::Tensor tensor) {
  auto& argument = arguments[position.argument];
  if (position.item) {
    argument.toList().set(*position.item, std::move(tensor));
  } else {
    argument = std::move(tensor);
  }
}

static std::atomic<uint64_t> values_made;

Value::Value(size_t nbytes, c10::Device device) : nbytes(nbytes), device(device), id(values_made++) {}

// A long history would overflow the stack if each value destroyed the next, so the outermost one does it in a loop.
Value::~Value() {
  thread_local std::vector<ValuePtr>* outermost = nullptr;
  std::vector<ValuePtr> own;
  auto& doomed = outermost ? *outermost : own;
  doomed.push_back(std::move(previous));
  if (step)
    for (auto& source : step->sources) doomed.push_back(std::move(source.value));
  if (outermost) return;
  outermost = &own;
  while (!own.empty()) {
    ValuePtr next = std::move(own.back());
    own.pop_back();
  }
  outermost = nullptr;
}

BareKernels::BareKernels()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                                      c10::default_excluded_set | c10::python_ks |
                                                                      c10::DispatchKeySet(kModeKey)) {}

}  // namespace memkit::lazy
