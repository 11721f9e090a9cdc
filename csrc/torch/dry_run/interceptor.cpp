#include "torch/dry_run/interceptor.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "core/forks.h"
#include "torch/dry_run/placeholders.h"
#include "torch/lazy/tensor.h"
#include "torch/ops/arguments.h"
#include "torch/ops/before_kernels.h"
#include "torch/ops/keys.h"

namespace memkit::dry_run {
namespace {

using c10::DispatchKey;

// Another thread may still be in our kernel when the run ends, so nothing here is ever destroyed.
struct Interception {
  std::atomic<bool> active = false, all_of_cuda = false;
  std::atomic<const Handler*> handler = nullptr;
  uint64_t process = 0;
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
  bool has_placeholder = false, has_cuda_placeholder = false;
};

Operands survey(const ops::KernelCall& call, bool is_ours) {
  Operands found;
  ops::for_each_tensor(ops::arguments_of(call.op, call.stack), [&](const at::Tensor& tensor, ops::Position) {
    const auto flags = add_flags(tensor, is_ours ? kSeen : 0);
    TORCH_CHECK(!(flags & kLeftOver), kLeftOverMessage);
    TORCH_CHECK(!is_ours || (flags & kBorn) || !lazy::is_offloaded(tensor),
                "a dry run cannot model weights that were offloaded before it.");
    found.has_cuda_placeholder |= (flags & kBorn) && tensor.is_cuda();
    found.has_placeholder |= (flags & kBorn) && (tensor.is_cuda() || (flags & kMadeUp));
  });
  return found;
}

void call_handler(const c10::OperatorHandle& op, c10::Device device, torch::jit::Stack& stack) {
  TORCH_CHECK(!lazy::RecipeLock::held_by_this_thread(), "a dry run cannot model lazy tensors. Build the model without ",
              "them, inside the dry run: it takes no memory there.");
  // All that lies above has seen this operator already, and must not see the handler's.
  c10::impl::ForceDispatchKeyGuard plain(
      c10::DispatchKeySet(ops::kLastKey),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  using FunctionModes = at::impl::PythonTorchFunctionTLS;
  auto restore = c10::make_scope_exit([outer = FunctionModes::get_disabled_state()] {
    FunctionModes::set_disabled_state(outer);
    is_in_handler = false;
  });
  FunctionModes::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  is_in_handler = true;
  (*interception.handler)(op, device, stack);
}

void stand_in_for_kernel(const ops::KernelCall& call) {
  const auto& op = call.op;
  // A factory with no kernel of its own calls one that has.
  if (is_in_handler || !interception.active ||
      (call.is_factory && !has_kernel(op, {DispatchKey::CPU, DispatchKey::CUDA})))
    return call.run();
  const bool is_ours = intercepts_this_thread();
  const auto [has_placeholder, has_cuda_placeholder] = survey(call, is_ours);
  const auto device = call.device();
  const bool is_cuda = device && device->is_cuda();
  if ((is_cuda || (device && device->is_cpu())) &&
      (is_ours || has_placeholder || (is_cuda && interception.all_of_cuda))) {
    if (!computes_nothing(op, *device)) return call_handler(op, *device, call.stack);
    // CUDA may have a kernel where the CPU has a loop of other operators. It must not run, on older tensors either.
    const bool is_composite = is_cuda && !op.hasKernelForDispatchKey(DispatchKey::CPU);
    if ((has_cuda_placeholder || is_composite) && call.keys.has(DispatchKey::Dense))
      return op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &call.stack);
  }
  call.run();
}

}  // namespace

void start_intercepting(Handler handler, bool all_of_cuda) {
  ops::set_gate(ops::Gatekeeper::kDryRun, &stand_in_for_kernel);
  interception.handler = new Handler(std::move(handler));
  interception.all_of_cuda = all_of_cuda;
  interception.process = forks::process();
  is_dry_thread = interception.active = true;
}

void stop_intercepting() {
  if (!interception.active.exchange(false)) return;
  is_dry_thread = false;
  ops::set_gate(ops::Gatekeeper::kDryRun, nullptr);
}

// A DataLoader's forked worker makes real batches.
bool intercepts_this_thread() {
  return is_dry_thread && interception.active && interception.process == forks::process();
}

}  // namespace memkit::dry_run
