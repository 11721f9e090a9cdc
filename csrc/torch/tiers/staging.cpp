#include "torch/tiers/staging.h"

#include "torch/lazy/buffers.h"
#include "torch/meter/meter.h"
#include "torch/pinned/host_allocator.h"

namespace memkit::tiers {

c10::Storage Staging::take(size_t nbytes, size_t most) {
  for (;;) {
    std::unique_lock lock(mutex_);
    if (uses_.empty() || bytes_ + nbytes <= most) break;
    const auto [oldest, size] = std::move(uses_.front());
    uses_.pop_front();
    bytes_ -= size;
    lock.unlock();
    oldest.order_before_unless_failed(c10::Stream(c10::Stream::DEFAULT, c10::kCPU));
  }
  auto memory = pinned_or_null(nbytes);
  if (!memory) meter::Meter::leave_out(c10::kCPU, [&] { memory = lazy::allocate(nbytes, c10::kCPU); });
  return memory;
}

void Staging::note_use(Transfer use, size_t nbytes) {
  std::lock_guard lock(mutex_);
  uses_.emplace_back(std::move(use), nbytes);
  bytes_ += nbytes;
}

c10::Storage pinned_or_null(size_t nbytes) try {
  return lazy::allocate(nbytes, c10::kCPU, pinned::role_allocator());
} catch (const c10::Error&) {
  return {};
}

}  // namespace memkit::tiers
