// The only calls into CUDA. They are looked up at run time, so the extension builds without the toolkit.
#pragma once

#include <c10/core/Stream.h>

#include "core/mapped_memory.h"

namespace memkit::pinned {

PageLock& page_lock();

bool is_capturing(c10::Stream stream);

// The device to pin under: the current one, unless only another has a context. Any call on a device without one
// would open it, and then every rank would hold memory on GPU 0.
c10::Device device_with_context();

// CUDA belongs to the process that started it.
bool in_forked_child();

}  // namespace memkit::pinned
