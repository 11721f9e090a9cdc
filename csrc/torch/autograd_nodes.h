// What autograd's nodes keep private. Apart from `compat.h`, because their header takes long to compile.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "torch/compat.h"

namespace memkit::compat {

// Whether another node has an edge to this one.
MEMKIT_EXPOSE(has_parent, bool, torch::autograd::Node, has_parent_);
// A weight's accumulating node holds it while it adds to the gradient.
MEMKIT_EXPOSE(mutex_of, std::mutex, torch::autograd::Node, mutex_);

}  // namespace memkit::compat
