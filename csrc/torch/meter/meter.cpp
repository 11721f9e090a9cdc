#include "torch/meter/meter.h"

#include <c10/core/CachingDeviceAllocator.h>

namespace memkit::meter {
namespace {

c10::CachingAllocator::Stat requested_bytes(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).requested_bytes[0];
}

}  // namespace

Meter::Meter(c10::Device device) : device_(device) {
  if (device.is_cpu()) {
    start_watching(*this);
  } else {
    const auto bytes = requested_bytes(device);
    start_ = bytes.current;
    freed_before_ = bytes.allocated - bytes.current;
  }
}

Meter::~Meter() {
  if (device_.is_cpu()) stop_watching(*this);
}

int64_t Meter::current() const {
  return device_.is_cpu() ? current_.load() : requested_bytes(device_).current - start_;
}

int64_t Meter::take_peak() {
  overlooked_ = 0;
  if (device_.is_cpu()) return peak_.exchange(current_);
  // As if nothing had been freed since the last call.
  const auto bytes = requested_bytes(device_);
  const auto bound = bytes.allocated - std::exchange(freed_before_, bytes.allocated - bytes.current);
  return std::clamp(bound, bytes.current, std::max(bytes.peak, bytes.current)) - start_;
}

void Meter::allocated(const void*, size_t nbytes) {
  peak_ = std::max(peak_.load(), (current_ += nbytes) + overlooked_);
}

void Meter::overlook(int64_t nbytes) { overlooked_ += nbytes; }

}  // namespace memkit::meter
