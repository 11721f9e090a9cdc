#include "torch/dry_run/interceptor.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "core/forks.h"
#include "torch/compat.h"
#include "torch/dry_run/placeholders.h"
#include "torch/lazy/tensor.h"
#include "torch/ops/arguments.h"
#include "torch/ops/keys.h"

namespace memkit::dry_run {
namespace {

using c10::DispatchKey;

// Every call passes it. Torch has kernels there for the operators that take a device, and lets the rest fall through.
constexpr auto kKey = DispatchKey::BackendSelect;

using FallbackTable = std::array<c10::impl::AnnotatedKernel, c10::num_runtime_entries>;
MEMKIT_EXPOSE(fallback_table_of, FallbackTable, c10::Dispatcher, backendFallbackKernels_);

// Another thread may still be in our kernel when the run ends, so nothing here is ever destroyed.
struct Interception {
  std::atomic<bool> active = false, all_of_cuda = false;
  std::atomic<const Handler*> handler = nullptr;
  uint64_t process = 0;
  std::unordered_map<c10::OperatorName, c10::SafeKernelFunction> factories;  // Torch's kernels. Filled once.
  std::vector<c10::RegistrationHandleRAII> registrations;
  std::string fallback_origin;
}& interception = *new Interception;

thread_local bool is_dry_thread = false, is_in_handler = false;

bool has_kernel(const c10::OperatorHandle& op, std::initializer_list<DispatchKey> keys) {
  return std::ranges::any_of(keys, [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

// Whether the CPU's code for it only describes tensors, or calls other operators. Then that code serves CUDA too.
bool computes_nothing(const c10::OperatorHandle& op, c10::Device device) {
  static const std::set<std::string> kDescribing{"aten::resize_", "aten::set_", "aten::is_set_to"};
  // These choose a library themselves, and call it directly.
  static const std::set<std::string> kComputing{"aten::copy_", "aten::convolution", "aten::_convolution",
                                                "aten::convolution_backward"};
  const auto& name = op.operator_name().name;
  if (kDescribing.contains(name)) return true;
  if (kComputing.contains(name)) return false;
  if (op.hasKernelForDispatchKey(DispatchKey::CPU)) {
    const auto& results = op.schema().returns();
    return results.size() == 1 && results[0].alias_info() && !results[0].alias_info()->isWrite();
  }
  if (has_kernel(op, {DispatchKey::CompositeImplicitAutograd}))
    return device.is_cpu() || !op.hasKernelForDispatchKey(DispatchKey::CUDA);
  // Outside ATen, this is also how a custom kernel is registered for all devices.
  return name.starts_with("aten::") &&
         has_kernel(op, {DispatchKey::CompositeExplicitAutograd, DispatchKey::CompositeExplicitAutogradNonFunctional});
}

struct Operands {
  std::optional<c10::Device> device;
  bool has_placeholder = false, has_cuda_placeholder = false;
};

Operands survey(const c10::OperatorHandle& op, const torch::jit::Stack& stack, bool is_factory, bool is_ours) {
  Operands found;
  const auto arguments = ops::arguments_of(op, stack);
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position) {
    const auto flags = add_flags(tensor, is_ours ? kSeen : 0);
    TORCH_CHECK(!(flags & kLeftOver), kLeftOverMessage);
    TORCH_CHECK(!is_ours || (flags & kBorn) || !lazy::is_offloaded(tensor),
                "a dry run cannot model weights that were offloaded before it.");
    found.has_cuda_placeholder |= (flags & kBorn) && tensor.is_cuda();
    found.has_placeholder |= (flags & kBorn) && (tensor.is_cuda() || (flags & kMadeUp));
    if (!found.device || found.device->is_cpu() || tensor.is_meta()) found.device = tensor.device();
  });
  if (!is_factory) return found;
  const auto named = std::ranges::find_if(arguments, &c10::IValue::isDevice);
  found.device = named != arguments.end() ? named->toDevice() : found.device.value_or(c10::kCPU);
  return found;
}

void call_handler(const c10::OperatorHandle& op, c10::Device device, torch::jit::Stack& stack) {
  TORCH_CHECK(!lazy::RecipeLock::held_by_this_thread(), "a dry run cannot model lazy tensors. Build the model without ",
              "them, inside the dry run: it takes no memory there.");
  // All that lies above has seen this operator already, and must not see the handler's.
  c10::impl::ForceDispatchKeyGuard plain(
      c10::DispatchKeySet(kKey), c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  using FunctionModes = at::impl::PythonTorchFunctionTLS;
  auto restore = c10::make_scope_exit([outer = FunctionModes::get_disabled_state()] {
    FunctionModes::set_disabled_state(outer);
    is_in_handler = false;
  });
  FunctionModes::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  is_in_handler = true;
  (*interception.handler)(op, device, stack);
}

template <bool kIsFactory>
void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!is_in_handler && interception.active) {
    const bool is_ours = intercepts_this_thread();
    const auto [device, has_placeholder, has_cuda_placeholder] = survey(op, *stack, kIsFactory, is_ours);
    const bool is_cuda = device && device->is_cuda();
    if ((is_cuda || (device && device->is_cpu())) &&
        (is_ours || has_placeholder || (is_cuda && interception.all_of_cuda))) {
      if (!computes_nothing(op, *device)) return call_handler(op, *device, *stack);
      // CUDA may have a kernel where the CPU has a loop of other operators. It must not run, on older tensors either.
      const bool is_composite = is_cuda && !op.hasKernelForDispatchKey(DispatchKey::CPU);
      if ((has_cuda_placeholder || is_composite) && keys.has(DispatchKey::Dense))
        return op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    }
  }
  if constexpr (kIsFactory) return interception.factories.at(op.operator_name()).callBoxed(op, keys, stack);
  op.redispatchBoxed(ops::below(kKey, keys), stack);
}

// The dispatcher refuses to replace a fallback, and registering one is the only way to have it update its tables.
void set_fallback(c10::KernelFunction function, std::string debug) {
  auto& dispatcher = c10::Dispatcher::singleton();
  fallback_table_of(dispatcher)[c10::getDispatchTableIndexForDispatchKey(kKey)] = {};
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(kKey, std::move(function), std::move(debug)));
}

}  // namespace

void start_intercepting(Handler handler, bool all_of_cuda) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto& fallback = fallback_table_of(dispatcher)[c10::getDispatchTableIndexForDispatchKey(kKey)];
  TORCH_CHECK(fallback.kernel.isFallthrough() && ops::comes_before(ops::kTapeKey, kKey), "the dispatch key ", kKey,
              " is not just above the kernels, or is in use.");
  if (interception.factories.empty())
    for (const auto& name : dispatcher.getRegistrationsForDispatchKey(kKey))
      if (const auto op = dispatcher.findSchema(name); op && name.getNamespace() == "aten")
        if (has_kernel(*op, {DispatchKey::CPU, DispatchKey::CUDA}) && name.name != "aten::is_pinned")
          interception.factories.emplace(name, op->getComputedKernelForDispatchKey(kKey));
  interception.handler = new Handler(std::move(handler));
  interception.all_of_cuda = all_of_cuda;
  interception.process = forks::process();
  interception.fallback_origin = fallback.debug;
  compat::WithoutWarnings overriding_is_meant;
  set_fallback(c10::KernelFunction::makeFromBoxedFunction<&kernel<false>>(), "torch-memkit");
  for (const auto& [name, torchs] : interception.factories)
    interception.registrations.push_back(dispatcher.registerImpl(
        name, kKey, c10::KernelFunction::makeFromBoxedFunction<&kernel<true>>(), {}, {}, "torch-memkit"));
  is_dry_thread = interception.active = true;
}

void stop_intercepting() {
  if (!interception.active.exchange(false)) return;
  is_dry_thread = false;
  interception.registrations.clear();
  set_fallback(c10::KernelFunction::makeFallthrough(), interception.fallback_origin);
}

// A DataLoader's forked worker makes real batches.
bool intercepts_this_thread() {
  return is_dry_thread && interception.active && interception.process == forks::process();
}

}  // namespace memkit::dry_run
