// A foreach or fused operator takes all of an optimizer's tensors at once. Called on one place of its lists at a time,
// it runs the same kernel on each.
#include "torch/deferred/take_over.h"
#include "torch/ops/facts.h"

namespace memkit::deferred {
namespace {

// An accelerator has one kernel for lists that are regular, and falls back to ordinary operators for all of any other.
bool is_regular(const lazy::Call& call, size_t place) {
  const at::Tensor* first = nullptr;
  for (const auto& operand : call.operands) {
    if (operand.position.item != place) continue;
    const auto& tensor = operand.tensor;
    first = first ? first : &tensor;
    const auto& head = call.arguments()[operand.position.argument].toListRef()[0].toTensor();
    if (!tensor.is_non_overlapping_and_dense() || !lie_alike(tensor, *first) || tensor.dtype() != head.dtype() ||
        tensor.device() != head.device())
      return false;
  }
  return true;
}

}  // namespace

bool split_lists(const lazy::Call& call, c10::Device device) {
  const auto& name = call.op.operator_name();
  const auto arguments = call.arguments();
  if (ops::listed("takes_lists", name) == ops::Listed::kNo || !arguments[0].isList()) return false;
  const size_t count = arguments[0].toListRef().size(), returns = call.op.schema().returns().size();
  auto is_splittable = [&](const c10::IValue& argument) {
    if (argument.isList()) return argument.toListRef().size() == count || argument.toListRef().empty();
    return !argument.isTensor() || argument.toTensor().numel() <= 1;
  };
  if (count < 2 || returns > 1 || !std::ranges::all_of(arguments, is_splittable)) return false;
  if (!device.is_cpu() && name.name.starts_with("aten::_foreach_"))
    for (size_t place = 1; place < count; ++place)
      if (is_regular(call, place) != is_regular(call, 0)) return false;

  c10::List<at::Tensor> results;
  for (size_t place = 0; place < count; ++place) {
    ops::Arguments stack(arguments.begin(), arguments.end());
    for (auto& argument : stack) {
      if (!argument.isList() || argument.toListRef().empty()) continue;
      c10::impl::GenericList one(argument.toList().elementType());
      one.push_back(argument.toListRef()[place]);
      argument = std::move(one);
    }
    call.op.callBoxed(stack);
    if (returns) results.push_back(stack.back().toTensorList().get(0));
  }
  torch::jit::drop(call.stack, arguments.size());
  if (returns) call.stack.emplace_back(std::move(results));
  return true;
}

}  // namespace memkit::deferred
