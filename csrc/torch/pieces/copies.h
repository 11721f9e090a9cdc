// Copies between the device and a matrix's home. On an accelerator they run beside the kernels of the tiles around
// them.
#pragma once

#include "torch/tiers/mover.h"

namespace memkit::pieces {

// In a dry run, it takes no room.
tiers::Stored new_home(size_t nbytes, c10::Device device, const std::string& folder);
// Memory for a range of a value, with its alignment. It comes from the dispatcher, so in a dry run it is a placeholder.
lazy::Window new_window(Range range, c10::Device device);

// The stream waits for a store only once `lag` more bytes have been stored, and for all of them when this dies.
class Storing {
 public:
  Storing(tiers::Stored& home, c10::Device device, size_t lag);
  Storing(const Storing&) = delete;
  ~Storing();

  void add(size_t offset, const at::Tensor& dense);

 private:
  tiers::Stored& home_;
  tiers::Mover mover_;
};

// Fills a tensor from a home. Nothing may read the tensor before `finish`.
class Loading {
 public:
  Loading(const tiers::Stored& home, size_t offset, at::Tensor dense);
  Loading(const Loading&) = delete;
  ~Loading();

  const at::Tensor& finish() const;

  const size_t offset;
  const at::Tensor dense;
  const c10::Stream stream;

 private:
  tiers::Transfer arrival_;
};

}  // namespace memkit::pieces
