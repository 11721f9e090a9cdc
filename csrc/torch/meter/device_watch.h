// Seeing every block that CUDA's caching allocator hands out and takes back, on every thread.
//
// The allocator's memory history is the user's: its settings cannot be read back, and so not restored. A trace tracker
// is independent of that history, of the peak statistics and of the profiler.
#pragma once

#include <c10/core/Device.h>

#include "torch/meter/host_watch.h"

namespace memkit::meter {

// The calls come under `locks::watchers`.
class DeviceWatcher {
 public:
  virtual void allocated(c10::Device device, const void* block, int64_t nbytes) = 0;
  // The allocator reports the size that was asked for. That of the block shows only afterwards, in its statistics.
  virtual void grew(c10::Device device, const void* block, int64_t nbytes) = 0;
  // For older blocks too.
  virtual void freed(c10::Device device, const void* block, int64_t nbytes) = 0;

 protected:
  ~DeviceWatcher() = default;
};

// Once CUDA has started. A tracker cannot be taken off again, so it idles while nobody watches. False if the allocator
// takes none.
bool attach_to_cuda();

void start_watching_devices(DeviceWatcher& watcher);
void stop_watching_devices(DeviceWatcher& watcher);

// The sizes that were asked for. A block that waits for another stream is freed when it can be used again.
void start_watching_requests(BlockWatcher& watcher, c10::Device device);
void stop_watching_requests(BlockWatcher& watcher);

// Reports what is still owed through `grew`.
void settle_devices();

}  // namespace memkit::meter
