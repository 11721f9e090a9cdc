// A port is where the tiles of one operand come from, or where those of one result go.
#pragma once

#include "torch/part.h"
#include "torch/pool/account.h"

namespace memkit::pieces {

// A tile always lies as its part's `packed` says, so a kernel cannot tell one kind of port from another.
class Port {
 public:
  virtual ~Port() = default;
  // This part will be taken next.
  virtual void prepare(const Part&) {}
  virtual at::Tensor take(const Part&) { TORCH_INTERNAL_ASSERT(false, "a result's port has nothing to take"); }
  // Gives back the tile that was taken last, or gives a result's tile in any layout.
  virtual void give(const Part&, const at::Tensor&) {}
};
using Ports = std::vector<std::unique_ptr<Port>>;

// A tensor that is at hand. A tile is a view of it if that lies as it must, and otherwise a copy.
class TensorPort final : public Port {
 public:
  explicit TensorPort(const at::Tensor& whole, bool reads = true, bool writes = false)
      : storage_(lazy::storage_of(whole)), reads_(reads), writes_(writes) {}

  at::Tensor take(const Part& part) override;
  void give(const Part& part, const at::Tensor& tile) override;

 private:
  const c10::Storage storage_;
  const bool reads_, writes_;
};

// Bytes in a tier. The next tile arrives, and the last one leaves, while a kernel works on this one. The caller must
// have a claim for the tiles that it takes. It takes the pool's lock itself.
class HomePort final : public Port {
 public:
  // Tiles have the alignment of `from`, and with `reads` its bytes. They are written to `to`, unless that is null.
  HomePort(pool::Account& account, tiers::Stored from, bool reads, tiers::Stored* to)
      : account_(account), from_(std::move(from)), reads_(reads && from_.value), to_(to) {}
  ~HomePort() override;

  void prepare(const Part& part) override;
  at::Tensor take(const Part& part) override;
  void give(const Part& part, const at::Tensor& tile) override;

 private:
  pool::Account& account_;
  const tiers::Stored from_;
  const bool reads_;
  tiers::Stored* const to_;
  tiers::Buffer current_, next_;
};

// Memory for a tile, with the alignment that it has in a whole that is aligned.
at::Tensor empty_tile(const Part& part, c10::Device device);
// How far past an aligned address the storage's bytes start, or will once it has them.
size_t misalignment_of(const c10::Storage& storage);

}  // namespace memkit::pieces
