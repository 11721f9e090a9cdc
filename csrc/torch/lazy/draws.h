// Random fills: skipping them, and on the CPU drawing any part of one later.
#pragma once

#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// The generator that `argument` stands for in a fill on `device`, or nothing if it is of another kind.
std::optional<at::Generator> generator_for(const c10::IValue& argument, c10::Device device);

// Completes `step.draw` and moves `generator` to where the step would leave it. With `may_jump`, and where this torch
// is seen to draw the fill in order on the CPU, nothing is drawn. Otherwise the step is run on scratch memory.
void skip_draw(Step& step, at::Generator generator, c10::Device device, bool may_jump);

// Draws elements [first, last) of a sliceable step into `window`, on all of torch's threads.
void draw_elements(const Step& step, const Window& window, int64_t first, int64_t last);

}  // namespace memkit::lazy
