// The key is torch's (see keys.h), so our kernels go in front of torch's own, and call those whenever a negated view
// needs them. Torch has one fallback there, which also serves operators that are defined later, and lets views and a
// few others fall through.
#include "torch/ops/below_autograd.h"

#include "torch/compat.h"
#include "torch/ops/arguments.h"
#include "torch/ops/fallbacks.h"
#include "torch/ops/keys.h"

namespace memkit::ops {
namespace {

thread_local Interceptor* current_interceptor = nullptr;
thread_local KernelWrapper* current_wrapper = nullptr;
thread_local Substitute* waiting_substitute = nullptr;
c10::KernelFunction& torchs_fallback = *new c10::KernelFunction;

// These layers lie below us, and call the operator again from the top, on the tensors that they have unwrapped.
constexpr c10::DispatchKeySet kUnwrappers({c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                                           c10::DispatchKey::Functionalize});

template <bool kResolvesNegation>
void kernel_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Intercepted call{op, keys, *stack, kResolvesNegation};
  if (!current_interceptor || keys.has_any(kUnwrappers)) return call.run();
  auto* interceptor = current_interceptor;
  InterceptGuard inner_calls_unseen(nullptr);
  interceptor->intercept(call);
}

bool falls_through(const c10::OperatorHandle& op) {
  return op.dumpComputedTable().find(c10::str(kTapeKey, ": fallthrough")) != std::string::npos;
}

}  // namespace

Substitute::Substitute(const c10::OperatorHandle& op, Kernel kernel, bool gives_way)
    : op_(op), kernel_(kernel), gives_way_(gives_way), outer_(std::exchange(waiting_substitute, this)) {
  install_interceptor_kernels();
}

Substitute::~Substitute() { waiting_substitute = outer_; }

bool Substitute::is_waiting() { return waiting_substitute; }
bool Substitute::insists() { return waiting_substitute && !waiting_substitute->gives_way_; }

KernelWrapper::KernelWrapper() : outer_(std::exchange(current_wrapper, this)) {}
KernelWrapper::~KernelWrapper() { current_wrapper = outer_; }
bool KernelWrapper::is_waiting() { return current_wrapper && !IsInsideKernel::active; }

void Intercepted::run() const {
  if (KernelWrapper::is_waiting() && !keys.has_any(kUnwrappers)) {
    IsInsideKernel inside(true);
    return current_wrapper->wrap(*this);
  }
  if (waiting_substitute && waiting_substitute->op_ == op)
    return std::exchange(waiting_substitute, nullptr)->kernel_(*this);
  bool negated = false;
  if (resolves_negation)
    for_each_tensor(arguments_of(op, stack), [&](const at::Tensor& tensor, Position) { negated |= tensor.is_neg(); });
  negated ? torchs_fallback.callBoxed(op, keys, &stack) : op.redispatchBoxed(below(kTapeKey, keys), &stack);
}

void install_interceptor_kernels() {
  // Never unregistered: operators run after every destructor.
  [[maybe_unused]] static auto* registrations = [] {
    auto& dispatcher = c10::Dispatcher::singleton();
    auto& fallback = fallback_for(kTapeKey);
    TORCH_CHECK(comes_before(c10::DispatchKey::ADInplaceOrView, kTapeKey) &&
                    comes_before(kTapeKey, c10::DispatchKey::Python) && fallback.kernel.isValid() &&
                    !fallback.kernel.isFallthrough(),
                "the dispatch key ", kTapeKey, " is not between autograd and dispatch modes, or has no fallback.");
    std::vector<c10::OperatorName> passed_by;
    for (const auto& name : dispatcher.getRegistrationsForDispatchKey(kTapeKey)) {
      const auto op = dispatcher.findSchema(name);
      if (op && falls_through(*op)) {
        passed_by.push_back(name);
      } else {
        TORCH_CHECK(name.getNamespace() != "aten", name, " has a kernel of its own for the dispatch key ", kTapeKey);
      }
    }

    compat::WithoutWarnings overriding_is_meant;
    auto* handles = new std::vector<c10::RegistrationHandleRAII>;
    torchs_fallback = std::exchange(fallback, {}).kernel;
    handles->push_back(dispatcher.registerFallback(
        kTapeKey, c10::KernelFunction::makeFromBoxedFunction<&kernel_below_autograd<true>>(), "torch-memkit"));
    const auto passing = c10::KernelFunction::makeFromBoxedFunction<&kernel_below_autograd<false>>();
    for (const auto& name : passed_by)
      handles->push_back(dispatcher.registerImpl(name, kTapeKey, passing, {}, {}, "torch-memkit"));
    return handles;
  }();
}

InterceptGuard::InterceptGuard(Interceptor* interceptor)
    : outer_(std::exchange(current_interceptor, interceptor)),
      outer_key_(c10::impl::tls_is_dispatch_key_included(kTapeKey)) {
  c10::impl::tls_set_dispatch_key_included(kTapeKey, interceptor != nullptr);
}

InterceptGuard::~InterceptGuard() {
  current_interceptor = outer_;
  c10::impl::tls_set_dispatch_key_included(kTapeKey, outer_key_);
}

bool InterceptGuard::active() { return current_interceptor != nullptr; }
bool InterceptGuard::announces_writes() { return current_interceptor && current_interceptor->announces_writes(); }

}  // namespace memkit::ops
