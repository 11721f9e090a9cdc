// Trying a claim about the installed kernels once, and remembering the outcome, also for later processes.
//
// An entry on disk is a file that holds the whole claim and then the outcome. Its folder stands for the machine and its
// libraries. A file with any other text is ignored, so a damaged or foreign one costs only a new trial.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <functional>

#include "core/thread_flag.h"

namespace memkit::pieces {

// While it lives, this thread works on a dry run's placeholders. No bytes move, and every split is taken to be exact.
using Pretending = ThreadFlag<struct PretendingName>;

// A trial costs several runs of its operator. So where the caller can do without, and the operator's shapes keep
// changing, a claim is tried only when it comes up a second time.
enum class Trial { kAlways, kIfWorthIt };

// `shapes` says what is claimed of `op`. With no room for the trial there is no proof, and the next call tries again.
bool prove(const c10::OperatorHandle& op, const std::string& shapes, c10::Device device, Trial trial,
           c10::function_ref<bool()> holds);

// `folder_for` is asked before each claim that this process does not know yet. With an empty answer, nothing is kept.
void keep_proofs_in(std::function<std::string(c10::Device)> folder_for);

}  // namespace memkit::pieces
