// Locking a storage's memory where it lies.
#pragma once

#include <c10/core/Storage.h>

namespace memkit::pinned {

// Returns false if the driver refuses. The storage unlocks itself when it is dropped.
bool lock_in_place(const c10::Storage& storage, bool shared);

// Returns false if the storage was not locked in place.
bool unlock_in_place(const c10::Storage& storage);

// Of the storages that are still in use.
size_t locked_in_place_bytes();

// Unlocks the memory of dropped storages now, and does not leave it to the background thread.
void unlock_dropped();

// Stops that thread for good. It must not be inside the driver or Python while they shut down.
void stop_unlocking();

}  // namespace memkit::pinned
