// Every dispatch key that this project uses. Torch has none to spare, so each is borrowed. Whoever installs a
// kernel on one checks first that this version of torch still lends it.
#pragma once

#include <c10/core/DispatchKeySet.h>

namespace memkit::ops {

// Marks a lazy tensor. The one key above autograd that a tensor can carry without upsetting `new_tensor`.
inline constexpr auto kTensorKey = c10::DispatchKey::PythonTLSSnapshot;

// In a thread's set, catches factories, which take no tensor. It must never be put on a tensor: `new_tensor` and `new`
// would raise.
inline constexpr auto kModeKey = c10::DispatchKey::DeferredInit;

// In a thread's set, catches operators below autograd, where autocast and composite operators have done their work.
// Torch needs this key for negated views, so it will not give it another job, and it only ever looks for it on tensors.
// So, unlike a dispatch mode or the key of fake tensors, it makes no operator choose other arithmetic. It must never be
// excluded, or negated views would lose their sign.
inline constexpr auto kTapeKey = c10::DispatchKey::Negative;

// Every call on every thread passes it, just above the kernels. Torch has kernels there for the operators that take a
// device, and lets the rest fall through.
inline constexpr auto kLastKey = c10::DispatchKey::BackendSelect;

// The keys of `keys` that come after `key`.
inline c10::DispatchKeySet below(c10::DispatchKey key, c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
}

// Whether all of `keys` are those of dense tensors with autograd: no subclass, transform, tracer or special layout.
inline bool is_ordinary(c10::DispatchKeySet keys) {
  constexpr auto kOrdinary =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::Dense, c10::DispatchKey::BackendSelect, kTensorKey});
  return ((keys - kOrdinary).raw_repr() & ~c10::full_backend_mask) == 0;
}

inline bool comes_before(c10::DispatchKey first, c10::DispatchKey second) {
  return below(first, c10::DispatchKeySet(second)).has(second);
}

}  // namespace memkit::ops
