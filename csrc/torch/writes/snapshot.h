// Bytes as they were before a write.
#pragma once

#include "torch/tiers/engine.h"
#include "torch/writes/watch.h"

namespace memkit::writes {

// A part of a storage. One that is not small leaves the device, so that it takes nothing from a budget.
class Snapshot {
 public:
  static constexpr size_t kLargestOnDevice = 64 << 10;

  // Needs `locks::residency`, and on an accelerator its engine.
  Snapshot(const c10::Storage& storage, Range range, const std::string& folder);

  // A storage of the old size and alignment, of which only the part may be touched.
  c10::Storage bytes() const;

 private:
  c10::Storage blank_part() const;

  c10::Device device_;
  size_t nbytes_, misalignment_;
  Range range_;
  c10::Storage part_;
  tiers::Stored away_;
};

// Puts back the bytes of tensors. It copies each only if something is about to write it.
class Backup {
 public:
  Backup() = default;
  Backup(const Backup&) = delete;

  void add(const at::Tensor& tensor);
  void restore();

 private:
  struct Item {
    c10::Storage storage;
    at::Tensor before{};
    std::optional<Watch> watch{};
  };

  std::deque<Item> items_;
};

}  // namespace memkit::writes
