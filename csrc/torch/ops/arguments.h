// Finding and replacing the tensors among an operator's boxed arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

namespace memkit::ops {

using Arguments = std::vector<c10::IValue>;

// Where a tensor stands among an operator's arguments.
struct Position {
  size_t argument;
  std::optional<size_t> item{};  // Within a list.

  bool operator==(const Position&) const = default;
};

// Before the call, and after it.
inline c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}
inline c10::ArrayRef<c10::IValue> results_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().returns().size());
}

// Lists are shared between copies of an IValue, so `put` needs arguments that came from `copy_arguments`.
inline Arguments copy_arguments(c10::ArrayRef<c10::IValue> arguments) {
  Arguments copy(arguments.begin(), arguments.end());
  for (auto& argument : copy)
    if (argument.isList()) argument = argument.toList().copy();
  return copy;
}

inline void put(Arguments& arguments, Position position, at::Tensor tensor) {
  auto& argument = arguments[position.argument];
  if (position.item) {
    argument.toList().set(*position.item, std::move(tensor));
  } else {
    argument = std::move(tensor);
  }
}

// Calls `visit(tensor, position)` for each defined tensor. One in a list of lists has the position of its inner list.
template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  auto offer = [&](const c10::IValue& value, Position position) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor(), position);
  };
  for (size_t i = 0; i < values.size(); ++i) {
    offer(values[i], {i, std::nullopt});
    if (!values[i].isList()) continue;
    const auto items = values[i].toListRef();
    for (size_t item = 0; item < items.size(); ++item) {
      offer(items[item], {i, item});
      if (items[item].isTensorList())
        for (const auto& inner : items[item].toListRef()) offer(inner, {i, item});
    }
  }
}

}  // namespace memkit::ops
