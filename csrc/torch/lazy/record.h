// Recording an operator on lazy tensors in place of running it.
#pragma once

#include <c10/util/FunctionRef.h>

#include "torch/lazy/call.h"

namespace memkit::lazy {

// Returns false, having done nothing, unless the result and the errors are sure to be eager's.
bool defer(const Call& call);

// A step with the call's arguments, less its tensors, and the conditions of this moment.
Step begin_step(const Call& call, Geometry target);

// Runs a trial on the bare kernels. If it fails, the call must run for real and raise its own error.
bool succeeds(c10::function_ref<void()> trial);

}  // namespace memkit::lazy
