// A head's product. It is kept whole, or block by block off the device, or computed again for each reader.
#pragma once

#include "torch/pieces/copies.h"
#include "torch/pieces/repeated_product.h"
#include "torch/pool/source.h"

namespace memkit::pieces {

// The shape of a tensor in pieces, with all its dimensions but the last merged.
struct Rows {
  // The few rows that are computed at once.
  static split::Blocks tiles_of(int64_t rows) { return {rows, rows / 128, 8}; }
  // The many that one product takes.
  static split::Blocks blocks_of(int64_t length) { return {length, std::max<int64_t>(length / 8, 64)}; }

  split::Blocks tiles() const { return tiles_of(rows); }
  // On an accelerator they are half as wide, since the next arrives while one is in use.
  split::Blocks column_blocks() const { return {columns, std::max<int64_t>(columns / (device.is_cpu() ? 8 : 16), 64)}; }
  size_t row_bytes() const { return columns * c10::elementSize(dtype); }
  size_t nbytes() const { return rows * row_bytes(); }
  tiers::Stored new_home() const { return pieces::new_home(nbytes(), device, folder); }

  int64_t rows, columns;
  c10::ScalarType dtype;
  c10::Device device;
  std::string folder;
};

class Logits final : public Rows, public lazy::Keeper, public pool::Evictable {
 public:
  explicit Logits(Rows shape) : Rows(std::move(shape)) {}

  lazy::Window window(Range range) override;
  // Gives up the whole, and if any tensor but one depends on it, keeps a copy off the device.
  at::Tensor give_up_whole();
  void store_whole();
  const void* idle_block() const override;
  void evict() override;

  at::Tensor whole;
  tiers::Stored away;
  std::optional<RepeatedProduct> product;
  std::shared_ptr<pool::Account> account;  // The budget that all work on it is charged to, if any.
  int tensors = 0;                         // The storages that depend on it.
  bool is_partly_overwritten = false;

 private:
  std::unique_ptr<Loading> ahead_;
  size_t latest_end_ = SIZE_MAX;  // Of the bytes that were loaded last.
};

}  // namespace memkit::pieces
