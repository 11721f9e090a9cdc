// A matrix product whose blocks the caller chooses, as a head's are.
#pragma once

#include "torch/pieces/trials.h"

namespace memkit::pieces {

enum class Along { kRows, kColumns };

// `mm`, or with a bias `addmm`, or `bmm` with one matrix `b` for the whole batch, as `matmul` calls it on a slice.
struct Product {
  static std::optional<Product> of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

  at::Tensor run() const;
  int64_t rows() const { return a.numel() / a.size(-1); }
  // None unless the blocks have the whole's bits. The operands' bytes are not read. Its last two are `a` and `b`.
  std::optional<split::Tiling> in_blocks(Along along, const Blocks& blocks, const std::string& folder) const;
  // The same for blocks of all its rows together. In a batch, one may be half as large again as the largest of those.
  std::optional<split::Tiling> in_row_blocks(const Blocks& blocks, const std::string& folder) const;

  at::Tensor bias, a, b;
  c10::Scalar beta = 1, alpha = 1;

 private:
  std::optional<split::Split> as_split() const;
};

}  // namespace memkit::pieces
