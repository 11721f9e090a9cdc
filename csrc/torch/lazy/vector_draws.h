// `uniform_` and `normal_` several times faster than torch, which draws its random words one call at a time.
//
// Nothing here is trusted: the caller uses it only after seeing it match the installed torch bit for bit.
#pragma once

#include <c10/core/ScalarType.h>

#include "core/mt19937.h"

namespace memkit::lazy {

struct Distribution {
  bool normal;  // Or else uniform.
  double first_parameter, second_parameter;
};

bool can_draw_with_vectors(c10::ScalarType dtype);

// `count` is a multiple of 16.
void draw_with_vectors(Distribution distribution, mt19937::State& state, c10::ScalarType dtype, void* out,
                       int64_t count);

}  // namespace memkit::lazy
