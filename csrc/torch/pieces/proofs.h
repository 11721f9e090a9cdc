// Trying a claim about the installed kernels once, and remembering the outcome, also for later processes.
//
// An entry on disk is a file that holds the whole claim and then the outcome. Its folder stands for the machine and its
// libraries. A file with any other text is ignored, so a damaged or foreign one costs only a new trial.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <functional>

namespace memkit::pieces {

// `claim` names the shapes. With no room for the trial there is no proof, and the next call tries again.
bool prove(const std::string& claim, c10::Device device, c10::function_ref<bool()> holds);

// `folder_for` is asked before each claim that this process does not know yet. With an empty answer, nothing is kept.
void keep_proofs_in(std::function<std::string(c10::Device)> folder_for);

}  // namespace memkit::pieces
