// Factories inside a block. Each returns false, having done nothing, if the tensor has to be real.
#pragma once

#include "torch/lazy/call.h"

namespace memkit::lazy {

bool defer_empty(const Call& call);
bool defer_sequence(const Call& call);

// `empty` and `empty_strided` from the stream role's allocator, with storage at once.
bool allocate_empty(const Call& call);

// A few factories get their memory behind the dispatcher's back, as `torch.tensor` does. This moves it afterwards.
void move_to_role_allocator(const c10::IValue& result);

}  // namespace memkit::lazy
