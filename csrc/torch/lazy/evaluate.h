// Computing a recipe, or a part of one. The caller holds the recipe lock.
#pragma once

#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// Writes at least `range` of `value` into `destination`, which is as large as the value. Returns the size of the
// largest piece that had to be computed for it, as a measure of the work.
size_t evaluate(const ValuePtr& value, Range range, const c10::Storage& destination, bool may_cache = true);

// Frees the results that were kept because they were asked for more than once.
void clear_cached_values();

}  // namespace memkit::lazy
