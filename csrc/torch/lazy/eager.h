// Running an operator for real when some of its arguments are lazy.
#pragma once

#include "torch/lazy/call.h"

namespace memkit::lazy {

// Gives the lazy arguments their bytes and runs the call. They keep the bytes, except that
//  - inside a block, what is only read stays lazy, because initializers look at weights that will never be used;
//  - anywhere, a small part of a large storage is computed and dropped, so a slice costs only that slice.
// A storage that the call overwrites whole is never computed.
void run_for_real(const Call& call, bool inside_block);

}  // namespace memkit::lazy
