// The only calls into CUDA. They are looked up at run time, so the extension builds without the toolkit.
#pragma once

#include <c10/core/Stream.h>

#include "core/mapped_memory.h"

namespace memkit::pinned {

PageLock& page_lock();

bool is_capturing(c10::Stream stream);

// While it lives, this thread may wait for work outside a capture that is under way.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { exchange(); }

 private:
  void exchange();

  int other_mode_ = 2;  // cudaStreamCaptureModeRelaxed.
};

// The address at which a device reaches pinned memory, or null if it cannot. Under WSL2 it is not the host's address.
void* address_on(c10::Device device, void* pinned);

// Whether the driver can map memory piece by piece, which expandable segments need. Some virtual GPUs cannot.
bool has_virtual_memory(c10::Device device);

// The device to pin under: the current one, unless only another has a context. Any call on a device without one
// would open it, and then every rank would hold memory on GPU 0.
c10::Device device_with_context();

// CUDA belongs to the process that started it.
bool in_forked_child();

}  // namespace memkit::pinned
