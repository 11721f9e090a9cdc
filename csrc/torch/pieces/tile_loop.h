// The one loop that takes work through its tiles: a split operator, a head's products, or an optimizer's batch.
#pragma once

#include "torch/pieces/ports.h"
#include "torch/split/tiling.h"

namespace memkit::pieces {

// Calls `compute` with a tensor from each port. A tensor is kept for as long as the next tiles have the same part.
void for_each_tile(size_t count, c10::function_ref<split::Tile(size_t)> tile_at, const Ports& ports,
                   c10::function_ref<void(const split::Tile&, c10::ArrayRef<at::Tensor>)> compute);

// Makes the port for a result, once the first tile has shown how that lies.
using MakePort = c10::function_ref<std::unique_ptr<Port>(size_t result, const Geometry& whole)>;

// Runs the operator on each tile. Returns its results that no axis cuts, such as sizes, and None for each other one.
torch::jit::Stack run_split(const split::Tiling& tiling, const Ports& operands, MakePort make_port);
// The same, but it returns all results, whole.
torch::jit::Stack run_split(const split::Tiling& tiling, const Ports& operands);

// A port for each of the split's own tensors.
Ports ports_of_tensors(const split::Split& split);

// Computes a piece. A dispatch mode sees that, but must not change it: it may have treated the whole otherwise, and it
// may be gone when the piece is computed again. Raises if it does.
at::Tensor as_piece(const std::string& name, c10::function_ref<at::Tensor()> compute);

}  // namespace memkit::pieces
