#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "torch/ops/below_autograd.h"
#include "torch/ops/keys.h"

namespace memkit::ops {

// While it lives, this thread runs the bare kernels, whatever it has turned on: autograd, autocast, inference mode,
// dispatch modes or our own contexts.
class BareKernels {
  InterceptGuard unseen_{nullptr};
  IsInsideKernel unwrapped_{true};
  c10::InferenceMode ordinary_tensors_{false};
  c10::AutoGradMode no_grad_{false};
  c10::impl::ForceDispatchKeyGuard keys_{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                         c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::default_excluded_set | c10::python_ks |
                                             c10::DispatchKeySet(kModeKey)};
};

// While it lives, operators run as a kernel's own would: unseen by autograd, autocast and the tape. Dispatch modes and
// offloaded tensors still work.
class InsideKernel {
  InterceptGuard unseen_{nullptr};
  IsInsideKernel unwrapped_{true};
  c10::AutoGradMode no_grad_{false};
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::DispatchKeySet(kModeKey)};
};

}  // namespace memkit::ops
