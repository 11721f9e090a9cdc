// Trying a split on the installed kernels.
//
// A kernel chooses its arithmetic by shape, so a tile may have other bits than it has in the whole. Nothing is assumed:
// the split is tried once, on numbers of the very shapes, strides and alignment. That needs the whole, which lies
// outside the device's memory as that of an operator that overflows does.
#pragma once

#include "torch/pieces/proofs.h"
#include "torch/split/tiling.h"

namespace memkit::pieces {

using split::Blocks;

// The operands' bytes are not read.
bool splits_exactly(const split::Tiling& tiling, const std::string& folder, Trial trial = Trial::kAlways);

// For a pointwise operator: whether its vector code and its scalar code agree, but for the bits of a NaN.
bool rounds_alike(const split::Split& split);

// A tensor for a trial to imitate: it has a layout and an alignment, and no bytes.
at::Tensor hollow(const Geometry& geometry, c10::Device device, size_t misalignment = 0);
at::Tensor hollow(const at::Tensor& like);

}  // namespace memkit::pieces
