// Which of a recipe's steps may be computed a slice at a time.
#pragma once

#include "torch/lazy/call.h"

namespace memkit::lazy {

// Sets `sliceable` on the value's step, and `finite_as` on the value.
void decide_slicing(Value& value, const Call& call);

}  // namespace memkit::lazy
