// A matrix product whose blocks the caller chooses, as a head's are.
#pragma once

#include "torch/pieces/trials.h"

namespace memkit::pieces {

// `mm`, or with a bias `addmm`.
struct Product {
  static std::optional<Product> of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

  at::Tensor run() const;
  // None unless the blocks have the whole's bits. The operands' bytes are not read. Its last two are `a` and `b`.
  std::optional<split::Tiling> in_blocks(Along along, const Blocks& blocks, const std::string& folder) const;

  at::Tensor bias, a, b;
  c10::Scalar beta = 1, alpha = 1;
};

}  // namespace memkit::pieces
