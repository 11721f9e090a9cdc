#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/compat.h"

namespace memkit::ops {

using Fallbacks = std::array<c10::impl::AnnotatedKernel, c10::num_runtime_entries>;
MEMKIT_EXPOSE(fallbacks_of, Fallbacks, c10::Dispatcher, backendFallbackKernels_);

// The dispatcher replaces a kernel when asked, but refuses to replace a fallback. So the old one is cleared by hand.
inline c10::impl::AnnotatedKernel& fallback_for(c10::DispatchKey key) {
  return fallbacks_of(c10::Dispatcher::singleton())[c10::getDispatchTableIndexForDispatchKey(key)];
}

}  // namespace memkit::ops
