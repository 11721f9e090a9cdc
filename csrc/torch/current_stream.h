#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

namespace memkit {

// Unlike `at::accelerator::getCurrentStream`, this also works for the CPU.
inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace memkit
