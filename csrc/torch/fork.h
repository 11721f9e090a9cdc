// The one place that hears of a fork. `fork.cpp` has all that is done about one, and `core/forks.h` counts them.
#pragma once

namespace memkit::fork {

// Once, as the extension loads.
void install_handlers();

}  // namespace memkit::fork
