// Copies and casts of stored weights, read from their file straight to their place, with no scratch memory to speak of.
#pragma once

#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// Whether the value's step copies a run of a file, with at most one cast on the way. Any part can be computed alone.
bool can_stream(const Value& value);

// In place of `replay`. It needs none of the step's sources.
void stream(const Step& step, Range part, const Window& target);

}  // namespace memkit::lazy
