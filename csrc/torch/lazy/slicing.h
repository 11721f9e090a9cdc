// Which steps may be computed a slice at a time.
#pragma once

#include "torch/lazy/recipe.h"
#include "torch/lazy/rules.h"

namespace memkit::lazy {

// Sets `sliceable` on the value's step, and `finite_as` on the value.
void decide_slicing(Value& value, Kind kind);

}  // namespace memkit::lazy
