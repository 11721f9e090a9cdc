#pragma once

#include <pthread.h>

#include <mutex>

namespace memkit::meter {

// Guards all that `track` keeps. Allocators take it under their own locks, so its holder waits for nothing else, and
// a waiter keeps the GIL: giving that up under an allocator's lock would deadlock.
inline std::mutex& leaf_mutex() {
  static auto* mutex = new std::mutex;
  [[maybe_unused]] static int held_over_forks =
      pthread_atfork([] { mutex->lock(); }, [] { mutex->unlock(); }, [] { mutex->unlock(); });
  return *mutex;
}

}  // namespace memkit::meter
