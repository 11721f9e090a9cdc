// What the contexts of this thread ask of new tensors.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>

#include "torch/ops/keys.h"

namespace memkit {

struct Modes {
  bool lazy = false;
  c10::Allocator* host_allocator = nullptr;  // The stream role's allocator for CPU tensors, if not the default.
};

inline thread_local Modes current_modes;

inline Modes exchange_modes(Modes modes) {
  c10::impl::tls_set_dispatch_key_included(ops::kModeKey, modes.lazy || modes.host_allocator);
  return std::exchange(current_modes, modes);
}

class ModesGuard {
 public:
  explicit ModesGuard(Modes modes) : outer_(exchange_modes(modes)) {}
  ModesGuard(const ModesGuard&) = delete;
  ~ModesGuard() { exchange_modes(outer_); }

 private:
  Modes outer_;
};

// Routes operators through the modes and through lazy tensors' rules. Until this is called, nothing is patched.
void install_kernels();

}  // namespace memkit
