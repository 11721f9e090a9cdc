// Factories inside a block. Each returns false, having done nothing, if the tensor has to be real.
#pragma once

#include "torch/lazy/call.h"

namespace memkit::lazy {

bool defer_empty(const Call& call);
bool defer_sequence(const Call& call);

// `empty` or `empty_strided` of an ordinary CPU tensor, with storage at once, from `allocator`.
bool answer_empty_on_host(const Call& call, c10::Allocator* allocator);

}  // namespace memkit::lazy
