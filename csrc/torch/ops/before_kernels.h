// Seeing the operators of every thread, at the last stop before their kernels.
//
// Autograd, autocast, dispatch modes, the tape and every composite operator have run by then as they always do. While
// no gate is set, torch's own tables are in place, and nothing costs anything.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace memkit::ops {

// A call passes their gates in this order.
enum class Gatekeeper { kSubclasses, kPool, kDryRun };

struct KernelCall {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  bool is_factory;  // It takes a device.
  size_t next_gate = 0;

  // Where it makes its results, if it has a tensor or a device among its arguments.
  std::optional<c10::Device> device() const;
  // Through the remaining gates, and then the kernel.
  void run() const;
};

using Gate = void (*)(const KernelCall&);

// With null, takes it away. Needs the GIL. Raises, having changed nothing, if this version of torch does not allow it.
void set_gate(Gatekeeper keeper, Gate gate);

}  // namespace memkit::ops
