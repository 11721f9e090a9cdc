// The pool's fences, made of torch's events.
#pragma once

#include <c10/core/Stream.h>

#include "core/block_pool.h"

namespace memkit::pinned {

StreamId id_of(c10::Stream stream);

FenceSource& event_fences();

}  // namespace memkit::pinned
