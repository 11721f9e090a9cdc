// A CPU's pointwise kernel gives each thread an equal share of the elements, and goes through a share in loops over the
// innermost dimension. It ends each loop in scalar code, which may round otherwise than its vector code, or make
// another NaN. So a tile has the whole's bits if each element meets the code that it meets in the whole.
#pragma once

#include "torch/split/split.h"

namespace memkit::split {

// Where a kernel's scalar code matters.
enum class Tails { kNowhere, kAtTheEnd, kAtEachThreadsEnd };

// None if the table of operators does not say how it loops.
std::optional<Tails> tails_of(const c10::OperatorHandle& op);

// For elements that lie in one run: tiles of at most `longest`, with scalar code only where the whole has it.
Borders flat_borders(int64_t numel, int64_t longest, Tails tails, int threads);

// For any other layout. Each list has the geometry of the result first, and then those of the operands.
bool loops_alike(c10::ArrayRef<Geometry> whole, c10::ArrayRef<Geometry> tile, int threads);

}  // namespace memkit::split
