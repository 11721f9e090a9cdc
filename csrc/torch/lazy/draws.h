// Random fills on the CPU: skipping them, and drawing any part of one later.
#pragma once

#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// The CPU generator that `argument` stands for, or nothing if it is of another kind.
std::optional<at::Generator> cpu_generator(const c10::IValue& argument);

// Completes `step.draw` and moves `generator` to where the step would leave it. With `may_jump`, and where this torch
// is seen to draw the fill in order, nothing is drawn. Otherwise the step is run on scratch memory.
void skip_draw(Step& step, at::Generator generator, bool may_jump);

// Draws elements [first, last) of a sliceable step into `storage`, on all of torch's threads.
void draw_elements(const Step& step, const c10::Storage& storage, int64_t first, int64_t last);

}  // namespace memkit::lazy
