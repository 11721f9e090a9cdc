// Factories inside a block. Each returns false, having done nothing, if the tensor has to be real.
#pragma once

#include "torch/lazy/call.h"

namespace memkit::lazy {

bool defer_empty(const Call& call);
bool defer_sequence(const Call& call);

// `empty` and `empty_strided` from the stream role's allocator, with storage at once.
bool allocate_empty(const Call& call);

}  // namespace memkit::lazy
