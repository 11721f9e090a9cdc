#include "torch/ops/before_kernels.h"

#include "torch/compat.h"
#include "torch/ops/arguments.h"
#include "torch/ops/fallbacks.h"
#include "torch/ops/keys.h"

namespace memkit::ops {
namespace {

// Another thread may still be in our kernel when the last gate goes, so nothing here is ever destroyed.
struct Gates {
  std::array<std::atomic<Gate>, 3> all{};
  std::unordered_map<c10::OperatorHandle, c10::SafeKernelFunction> factories;  // Torch's kernels. Filled once.
  std::vector<c10::RegistrationHandleRAII> registrations;
  std::string fallback_origin;

  bool is_any_set() const {
    return std::ranges::any_of(all, [](const auto& gate) { return gate.load() != nullptr; });
  }
}& gates = *new Gates;

template <bool kIsFactory>
void kernel_before_kernels(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  KernelCall{op, keys, *stack, kIsFactory}.run();
}

// Registering a fallback is the only way to have the dispatcher update its tables.
void set_last_fallback(c10::KernelFunction function, std::string origin) {
  fallback_for(kLastKey) = {};
  auto& dispatcher = c10::Dispatcher::singleton();
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(kLastKey, std::move(function), std::move(origin)));
}

void install_last_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto& fallback = fallback_for(kLastKey);
  TORCH_CHECK(fallback.kernel.isFallthrough() && comes_before(kTapeKey, kLastKey), "the dispatch key ", kLastKey,
              " is not just above the kernels, or is in use.");
  if (gates.factories.empty())
    for (const auto& name : dispatcher.getRegistrationsForDispatchKey(kLastKey))
      if (const auto op = dispatcher.findSchema(name); op && name.getNamespace() == "aten")
        if (op->schema().argumentIndexWithName("device") && name.name != "aten::is_pinned")
          gates.factories.emplace(*op, op->getComputedKernelForDispatchKey(kLastKey));
  gates.fallback_origin = fallback.debug;
  compat::WithoutWarnings overriding_is_meant;
  set_last_fallback(c10::KernelFunction::makeFromBoxedFunction<&kernel_before_kernels<false>>(), "torch-memkit");
  const auto for_factories = c10::KernelFunction::makeFromBoxedFunction<&kernel_before_kernels<true>>();
  for (const auto& [op, torchs] : gates.factories)
    gates.registrations.push_back(
        dispatcher.registerImpl(op.operator_name(), kLastKey, for_factories, {}, {}, "torch-memkit"));
}

}  // namespace

std::optional<c10::Device> KernelCall::device() const {
  const auto arguments = arguments_of(op, stack);
  if (is_factory)
    if (const auto named = std::ranges::find_if(arguments, &c10::IValue::isDevice); named != arguments.end())
      return named->toDevice();
  std::optional<c10::Device> found;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position) {
    if (!found || found->is_cpu() || tensor.is_meta()) found = tensor.device();
  });
  return is_factory ? found.value_or(c10::kCPU) : found;
}

void KernelCall::run() const {
  for (size_t index = next_gate; index < gates.all.size(); ++index)
    if (const Gate gate = gates.all[index]) return gate({op, keys, stack, is_factory, index + 1});
  if (is_factory) return gates.factories.at(op).callBoxed(op, keys, &stack);
  op.redispatchBoxed(below(kLastKey, keys), &stack);
}

void set_gate(Gatekeeper keeper, Gate gate) {
  const bool was_any_set = gates.is_any_set();
  if (gate && !was_any_set) install_last_kernels();
  gates.all[size_t(keeper)] = gate;
  if (!was_any_set || gates.is_any_set()) return;
  gates.registrations.clear();
  set_last_fallback(c10::KernelFunction::makeFallthrough(), gates.fallback_origin);
}

}  // namespace memkit::ops
