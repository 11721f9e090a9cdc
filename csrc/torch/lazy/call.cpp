#include "torch/lazy/call.h"

#include <span>

#include "torch/modes.h"
#include "torch/ops/facts.h"

namespace memkit::lazy {

Call::Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
    : op(op), kind(kind_of(op)), keys(ops::below(kModeKey, keys)), stack(stack) {
  const auto& facts = ops::facts_of(op);
  // Another library's schema may keep quiet about a write, unless it is made for torch.compile, which relies on it.
  const bool may_write_all = kind == Kind::kReal && !op.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  ops::for_each_tensor(arguments(), [&](const at::Tensor& tensor, Position position) {
    const bool reshaped = facts.changes_shape && position.argument == 0;
    operands.push_back(
        {position, tensor, may_write_all || reshaped || facts.writes_to(position.argument, arguments())});
  });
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
  const bool is_wrapped = ops::KernelWrapper::is_waiting() && is_on_ordinary_tensors();
  op.redispatchBoxed(is_wrapped ? keys.add(ops::kTapeKey) : keys, &stack);
}

void Call::run_with(ops::Substitute::Kernel kernel, bool gives_way) const {
  ModesGuard eager({.host_allocator = current_modes.host_allocator});
  ops::Substitute substitute(op, kernel, gives_way);
  op.redispatchBoxed(keys.add(ops::kTapeKey), &stack);
}

// Those that do not offload come first, since only they know what to do with their storages.
bool Call::is_taken_over() const {
  std::shared_ptr<Provider> provider;
  for (const auto& operand : operands)
    if (operand.is_managed() && (!provider || provider->offloads()))
      provider = LazyStorage::of(operand.tensor)->provider();
  return provider && provider->takes_over(*this);
}

void Call::answer(c10::IValue result) const {
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.push_back(std::move(result));
}

void Call::answer_in_place(const at::Tensor& written) const {
  if (keys.has(c10::DispatchKey::ADInplaceOrView)) written.unsafeGetTensorImpl()->bump_version();
  answer(written);
}

void Call::guard_results() const {
  for (auto& result : std::span(stack).last(op.schema().returns().size())) {
    if (result.isTensor()) result = guarded_if_lazy(std::move(result).toTensor());
    if (!result.isTensorList()) continue;
    auto views = result.toTensorList();
    for (size_t i = 0; i < views.size(); ++i) views.set(i, guarded_if_lazy(views.extract(i)));
  }
}

void Call::with_offloaded_operands(c10::function_ref<void()> body) const {
  c10::SmallVector<std::shared_ptr<Provider>, 2> providers;
  for (const auto& operand : operands) {
    auto* storage = LazyStorage::of(operand.tensor);
    if (storage && storage->provider() && !std::ranges::count(providers, storage->provider()))
      providers.push_back(storage->provider());
  }
  auto from = [&](auto& self, size_t first) -> void {
    if (first < providers.size()) return providers[first]->run(*this, [&] { self(self, first + 1); });
    body();
    // An operator with no view rule may still return an alias, and that needs a guard before the bytes go.
    if (first == 0) return;
    guard_results();
    // An operator such as `set_` gives its operand another storage.
    for (const auto& operand : operands)
      if (operand.written) update_key(operand.tensor);
  };
  from(from, 0);
}

bool Call::is_on_ordinary_tensors() const {
  // The tape puts its key in the thread's set. On a tensor it means a negated view. Subclasses never come this far.
  return is_ordinary(keys.remove(ops::kTapeKey).remove(c10::DispatchKey::Python)) &&
         std::ranges::none_of(operands, [](const Operand& operand) { return operand.tensor.is_neg(); });
}

}  // namespace memkit::lazy
