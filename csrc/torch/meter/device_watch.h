// Seeing every block that CUDA's caching allocator hands out and takes back, on every thread.
//
// The allocator's memory history is the user's: its settings cannot be read back, and so not restored. A trace tracker
// is independent of that history, of the peak statistics and of the profiler.
#pragma once

#include <c10/core/Device.h>

#include "torch/meter/host_watch.h"

namespace memkit::meter {

// A request that ran out of memory, and the state of the whole device then.
struct Refusal {
  int64_t requested = 0, allocated = 0, reserved = 0, free = 0;
};

// The calls come under `locks::watchers`.
class DeviceWatcher {
 public:
  virtual void allocated(c10::Device device, const void* block, int64_t nbytes) = 0;
  // The allocator reports the size that was asked for. That of the block shows only afterwards, in its statistics.
  virtual void grew(c10::Device device, const void* block, int64_t nbytes) = 0;
  // For older blocks too.
  virtual void freed(c10::Device device, const void* block, int64_t nbytes) = 0;
  // Memory that the allocator has taken from the driver, or if negative, given back.
  virtual void reserved(c10::Device device, int64_t change) = 0;
  virtual void refused(c10::Device device, const Refusal& refusal) = 0;

 protected:
  ~DeviceWatcher() = default;
};

// Once CUDA has started. A tracker cannot be taken off again, so it idles while nobody watches. False if the allocator
// takes none.
bool attach_to_cuda();

// From now on, each thread's `Payer` hears before the accelerator's allocator takes memory. In allocation_hook.cpp.
void hear_before_device_allocations(c10::DeviceType type);

void start_watching_devices(DeviceWatcher& watcher);
void stop_watching_devices(DeviceWatcher& watcher);

// The sizes that were asked for. A block that waits for another stream is freed when it can be used again.
void start_watching_requests(BlockWatcher& watcher, c10::Device device);
void stop_watching_requests(BlockWatcher& watcher);

// Reports what is still owed through `grew`.
void settle_devices();

// A dry run's model of the allocator reports to the same watchers. All but `begin` and `end` need `locks::watchers`.
namespace modelled {

// In between, `attach_to_cuda` succeeds and attaches to nothing. For a machine with no GPU.
void begin();
void end();

void allocated(c10::Device device, const void* block, int64_t requested, int64_t nbytes);
void freed(c10::Device device, const void* block, int64_t requested, int64_t nbytes);
void reserved(c10::Device device, int64_t change);
void refused(c10::Device device, const Refusal& refusal);

}  // namespace modelled

}  // namespace memkit::meter
