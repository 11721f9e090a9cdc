#include "torch/lazy/call.h"

#include "torch/modes.h"

namespace memkit::lazy {

Call::Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
    : op(op),
      kind(kind_of(op)),
      keys(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kModeKey)),
      stack(stack) {
  const auto values = arguments();
  for (size_t i = 0; i < values.size(); ++i) {
    const auto* alias = op.schema().arguments()[i].alias_info();
    auto add = [&](const c10::IValue& value, std::optional<size_t> item) {
      if (value.isTensor() && value.toTensor().defined())
        operands.push_back({{i, item}, value.toTensor(), alias && alias->isWrite()});
    };
    add(values[i], std::nullopt);
    if (!values[i].isList()) continue;
    const auto items = values[i].toListRef();
    for (size_t item = 0; item < items.size(); ++item) add(items[item], item);
  }
}

const Operand* Call::target() const {
  if (std::ranges::count_if(operands, &Operand::written) != 1) return nullptr;
  return std::ranges::find_if(operands, &Operand::written);
}

bool Call::overwrites_whole_storage() const {
  if (kind != Kind::kFill && kind != Kind::kCopy && kind != Kind::kDraw && kind != Kind::kOpaqueDraw) return false;
  const Operand* written = target();
  const LazyStorage* storage = written ? written->lazy() : nullptr;
  return storage && written->tensor.nbytes() == storage->nbytes() && written->tensor.is_non_overlapping_and_dense() &&
         std::ranges::count(operands, storage, &Operand::lazy) == 1;
}

bool Call::autograd_is_watching() const {
  return keys.has_any(c10::autograd_dispatch_keyset) && std::ranges::any_of(operands, [](const Operand& operand) {
           return (c10::GradMode::is_enabled() && operand.tensor.requires_grad()) ||
                  operand.tensor._fw_grad(0).defined();
         });
}

void Call::run() const {
  ModesGuard eager({.host_allocator = current_modes.host_allocator});
  pass_on();
}

void Call::answer(c10::IValue result) const {
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.push_back(std::move(result));
}

void Call::answer_in_place(const at::Tensor& written) const {
  if (keys.has(c10::DispatchKey::ADInplaceOrView)) written.unsafeGetTensorImpl()->bump_version();
  answer(written);
}

bool is_ordinary(c10::DispatchKeySet keys) {
  constexpr auto kOrdinary =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::Dense, c10::DispatchKey::BackendSelect, kTensorKey});
  return ((keys - kOrdinary).raw_repr() & ~c10::full_backend_mask) == 0;
}

}  // namespace memkit::lazy
