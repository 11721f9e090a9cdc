// A head's product that runs again, block by block, for each operator that reads its logits. A GPU multiplies faster
// than its link carries the result. Copies of the operands wait off the device, so the program may change its own.
#pragma once

#include <list>

#include "torch/ops/captured_call.h"
#include "torch/pieces/copies.h"
#include "torch/split/tiling.h"

namespace memkit::pieces {

class RepeatedProduct {
 public:
  // The tiling must cut a contiguous result by rows, and nothing else. It starts copying the operands.
  RepeatedProduct(split::Tiling tiling, size_t row_bytes, const std::string& folder);

  lazy::Window window(Range range);
  // Frees the operands and the latest block, which otherwise stay on the device.
  void rest();

  // Whether its readers have skipped about so much that storing the result would have been quicker.
  bool is_overused() const;
  void store_in(tiers::Stored& home);

 private:
  Range bytes_of(size_t block) const;
  lazy::Window compute(size_t block);

  split::Tiling tiling_;  // Its operands are hollow.
  ops::CapturedCall call_;
  const size_t row_bytes_;
  c10::Stream stream_;
  std::vector<tiers::Stored> homes_;
  std::list<Storing> storing_;
  std::vector<c10::Storage> operands_;
  lazy::Window latest_;
  size_t latest_block_ = 0, blocks_computed_ = 0, fetches_ = 0;
};

}  // namespace memkit::pieces
