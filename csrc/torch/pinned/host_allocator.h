// The pinned pool as torch sees it.
//
// Torch's copy path reports each asynchronous copy to the installed host allocator and to nobody else, so a pool that
// is not installed would hand out blocks while they are still being copied. The first use of the pool therefore puts
// a wrapper in front of torch's allocator, for good. It learns of every copy, and forwards what is not the pool's.
#pragma once

#include <c10/core/Allocator.h>

#include <shared_mutex>

#include "core/block_pool.h"

namespace memkit::pinned {

// The allocator of the pinned stream role. Needs a CUDA build of torch.
c10::Allocator* role_allocator();

// A forked child starts afresh. The blocks that it inherits are the parent's, so freeing them there does nothing.
void abandon_pool();

// Whether torch's own pinned allocations come from the pool outside that role too.
void serve_torch(bool enabled);

// Wraps memory from elsewhere so that `owner` is dropped only once its storage is gone and its copies have finished.
// Works without CUDA too.
c10::DataPtr lend_through_pool(void* address, size_t size, std::shared_ptr<void> owner);

// Most driver calls would break a graph capture. While the result owns its lock, none is underway and none can begin.
std::shared_lock<std::shared_mutex> outside_capture();

// For calls that manage the pool. Raises during graph capture and in a forked child.
BlockPool& managed_pool();

// Returns false if the driver refuses.
bool reserve(size_t size);

}  // namespace memkit::pinned
