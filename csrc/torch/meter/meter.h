#pragma once

#include <c10/core/Device.h>

#include <atomic>

#include "torch/meter/host_watch.h"

namespace memkit::meter {

// The bytes of tensor memory on one device, above what was there when the meter was made.
class Meter final : HostWatcher {
 public:
  explicit Meter(c10::Device device);
  Meter(const Meter&) = delete;
  ~Meter();

  int64_t current() const;
  // The most since the last call. On an accelerator, whose own peak is the user's to reset, it is an upper bound.
  int64_t take_peak();
  // The next peak counts these bytes, which have just been freed to make room, as if they were still there.
  void overlook(int64_t nbytes);

 private:
  void allocated(const void*, size_t nbytes) override;
  void freed(const void*, size_t nbytes) override { current_ -= nbytes; }

  const c10::Device device_;
  std::atomic<int64_t> current_ = 0, peak_ = 0, overlooked_ = 0;  // On the CPU.
  int64_t start_ = 0, freed_before_ = 0;                          // On an accelerator.
};

}  // namespace memkit::meter
