// The recording behind one `track` block: a ledger for each device.
#pragma once

#include <chrono>
#include <unordered_map>

#include "torch/meter/device_watch.h"
#include "torch/meter/host_watch.h"
#include "torch/tracking/ledger.h"

namespace memkit::meter {

// Made and stopped under the GIL.
class Tracker final : BlockWatcher, DeviceWatcher {
 public:
  Tracker();
  Tracker(const Tracker&) = delete;
  ~Tracker() { stop(); }
  void stop();

  double seconds() const;
  // Of the devices that have allocated.
  std::vector<std::pair<c10::Device, int64_t>> peaks();
  Statement statement(c10::Device device);
  int64_t level(c10::Device device);
  int64_t most_reserved(c10::Device device);

  void tick(Clock clock);
  std::vector<std::pair<c10::Device, Suspect>> suspects();
  // If its storage was born under this tracker.
  std::optional<Origin> origin_of(const at::TensorBase& tensor);
  // The CPU's allocator only raises, so whoever sees the error says so.
  void host_refused(const Refusal& refusal);

  // These speak to every running tracker. They neither touch nor keep the tensor, and skip one with no bytes.
  static void label(const at::TensorBase& tensor, Label label);
  // With its gradient.
  static void label_weight(const at::TensorBase& tensor, Owner owner);
  static Owner owner_of(const at::TensorBase& tensor);

 private:
  void allocated(const void* block, size_t nbytes) override;
  void freed(const void* block, size_t nbytes) override;
  void allocated(c10::Device device, const void* block, int64_t nbytes) override;
  void grew(c10::Device device, const void* block, int64_t nbytes) override;
  void freed(c10::Device device, const void* block, int64_t nbytes) override;
  void reserved(c10::Device device, int64_t change) override;
  void refused(c10::Device device, const Refusal& refusal) override;

  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::unordered_map<c10::Device, Ledger> ledgers_;
  bool running_ = true;
};

}  // namespace memkit::meter
