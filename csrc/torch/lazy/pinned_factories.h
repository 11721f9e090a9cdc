// Which new tensors the pinned role serves. The kernel of lazy tensors asks, since it sees every factory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace memkit::lazy {

// The role's allocator serves these only: some kernels need the default one for their workspace.
bool is_served_by_role(const c10::OperatorHandle& op);

// A few factories get their memory behind the dispatcher's back, as `torch.tensor` does. This moves it afterwards.
void move_to_role_allocator(const c10::IValue& result);

}  // namespace memkit::lazy
