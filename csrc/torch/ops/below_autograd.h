// Seeing one thread's operators below autograd, just before their kernels run.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "core/thread_flag.h"

namespace memkit::ops {

// Set while a kernel runs, or code of ours that stands for one. The tensors that it makes are its own business.
using IsInsideKernel = ThreadFlag<struct IsInsideKernelName>;

// An operator on its way to its kernel.
struct Intercepted {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  bool resolves_negation;  // Whether torch has work to do at our key, should an argument be a negated view.

  void run() const;
};

class Interceptor {
 public:
  // Must run the call. What that calls in turn is not intercepted.
  virtual void intercept(const Intercepted& call) = 0;
  // Whether it tells the watches of each write that an operator declares.
  virtual bool announces_writes() const { return false; }

 protected:
  ~Interceptor() = default;
};

// While it lives, each of this thread's calls that has the tape's key comes here last, after any interceptor.
class KernelWrapper {
 public:
  KernelWrapper(const KernelWrapper&) = delete;
  // Must run the call. What that calls in turn is not wrapped.
  virtual void wrap(const Intercepted& call) = 0;
  // Whether a call that began now would be wrapped.
  static bool is_waiting();

 protected:
  KernelWrapper();
  ~KernelWrapper();

 private:
  KernelWrapper* const outer_;
};

// While it lives, this thread's next call of `op` that has the tape's key goes to `kernel`, after any interceptor.
class Substitute {
 public:
  using Kernel = c10::function_ref<void(const Intercepted&)>;

  // With `gives_way`, an interceptor that has a better way to carry out the call may take that instead.
  Substitute(const c10::OperatorHandle& op, Kernel kernel, bool gives_way);
  Substitute(const Substitute&) = delete;
  ~Substitute();

  static bool is_waiting();
  static bool insists();

 private:
  friend struct Intercepted;

  const c10::OperatorHandle& op_;
  const Kernel kernel_;
  const bool gives_way_;
  Substitute* const outer_;
};

// Once, for good. Raises, having changed nothing, if this version of torch does not allow it.
void install_interceptor_kernels();

// While it lives, this thread's operators go to `interceptor`, or with null to nobody. The kernels must be installed.
class InterceptGuard {
 public:
  explicit InterceptGuard(Interceptor* interceptor);
  InterceptGuard(const InterceptGuard&) = delete;
  ~InterceptGuard();

  static bool active();
  static bool announces_writes();

 private:
  Interceptor* outer_;
  bool outer_key_;
};

}  // namespace memkit::ops
