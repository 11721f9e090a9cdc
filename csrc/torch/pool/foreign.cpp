#include "torch/pool/foreign.h"

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "torch/lazy/dispatch.h"
#include "torch/ops/fallbacks.h"
#include "torch/pool/account.h"
#include "torch/pool/addresses.h"
#include "torch/pool/collectives.h"
#include "torch/pool/lock.h"
#include "torch/pool/process.h"
#include "torch/pool/scope.h"
#include "torch/writes/watch.h"

namespace memkit::pool {
namespace {

c10::KernelFunction& torchs_fallback = *new c10::KernelFunction;

// An operator that computes no tensor is there to keep something, as one that registers a buffer or packs a weight is.
bool is_done_when_it_returns(const c10::OperatorHandle& op) {
  const auto library = op.operator_name().getNamespace().value_or("");
  if (library == "symm_mem" || library.starts_with("_c10d_functional")) return false;
  const auto& schema = op.schema();
  return schema.is_mutable() || std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
           const auto inner = result.type()->containedTypes();
           return (inner.empty() ? result.type() : inner[0])->kind() == c10::TypeKind::TensorType;
         });
}

void foreign_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  auto as_torch_does = [&] { torchs_fallback.callBoxed(op, keys, stack); };
  if (op.operator_name().getNamespace() == "c10d") return run_collective(op, *stack, as_torch_does);
  if (is_done_when_it_returns(op)) return lazy::dispatch(op, keys, stack);
  LeasingForGood for_good(true);
  as_torch_does();
}

// An operator that is never called. It stands for the library's kernels wherever the pool wants one.
c10::OperatorHandle operator_for(const std::string& library) {
  const c10::OperatorName name("torch_memkit::" + library + "_kernel", "");
  auto& dispatcher = c10::Dispatcher::singleton();
  Lock lock;
  if (const auto known = dispatcher.findSchema(name)) return *known;
  auto* definitions = new torch::Library(torch::Library::FRAGMENT, "torch_memkit", std::nullopt, __FILE__, __LINE__);
  definitions->def((library + "_kernel(Tensor[] reads, Tensor(a!)[] writes) -> ()").c_str());
  return *dispatcher.findSchema(name);
}

struct PassingOn final : ops::Interceptor {
  void intercept(const ops::Intercepted& call) override { call.run(); }
};

}  // namespace

void install_foreign_operators() {
  // Never unregistered: cells may outlive every destructor.
  [[maybe_unused]] static auto* registration = [] {
    torchs_fallback = std::exchange(ops::fallback_for(ops::kTensorKey), {}).kernel;
    return new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
        ops::kTensorKey, c10::KernelFunction::makeFromBoxedFunction<&foreign_operator>(), "torch-memkit"));
  }();
}

void run_foreign_kernel(const std::string& library, const std::vector<at::Tensor>& reads,
                        const std::vector<at::Tensor>& writes, c10::function_ref<void()> launch) {
  // No tape sees this call.
  for (const auto& tensor : writes)
    if (cell_of(tensor)) writes::announce(lazy::storage_of(tensor));
  const auto op = operator_for(library);
  torch::jit::Stack stack{reads, writes};
  lazy::Call call(op, {}, stack);
  for (auto& operand : call.operands) operand.written = operand.position.argument == 1;
  call.with_offloaded_operands(launch);
}

void run_in_account(std::shared_ptr<Account> owner, bool with_factories, c10::function_ref<void()> work) {
  if (!owner) return work();
  std::optional<Scope> scope;
  if (owner != Scope::current()) scope.emplace(std::move(owner));
  PassingOn passing_on;
  std::optional<ops::InterceptGuard> sees_factories;
  if (with_factories && !ops::InterceptGuard::active()) sees_factories.emplace(&passing_on);
  work();
}

at::Tensor empty_in_account(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                            c10::Device device) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, device));
  at::Tensor plain = at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(device.type()), keys, dtype);
  const auto account = Scope::is_open_on(plain.device()) ? Scope::current() : process_account(plain.device());
  if (!account || account->mover().is_dry() || ops::IsInsideKernel::active) return plain;
  Lock lock;
  return account->make_cell_of_result(std::move(plain));
}

}  // namespace memkit::pool
