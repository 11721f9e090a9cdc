// The one place that hears of a fork. `fork.cpp` has all that is done about one.
#pragma once

#include <cstdint>

namespace memkit::fork {

// Once, as the extension loads.
void install_handlers();

// The forks so far, of this process and its ancestors. It grows on both sides, so what was made at a lower count may
// be shared with another process.
uint64_t count();

// Changes only in a child. There the parent's threads are gone, and its use of CUDA is lost.
uint64_t process();

}  // namespace memkit::fork
