// Matrix products and sums in blocks.
//
// A kernel chooses its arithmetic by shape, so a block may have other bits than it has in the whole. Nothing is
// assumed: each split is tried once on the installed kernels, on numbers of the very shapes and strides. That
// needs the whole, whose room is borrowed outside any budget: from a mapped file on the CPU, and from free memory
// elsewhere.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/thread_flag.h"
#include "torch/geometry.h"
#include "torch/ops/arguments.h"

namespace memkit::pieces {

// While it lives, this thread works on a dry run's placeholders. No bytes move, and every split is taken to be exact.
using Pretending = ThreadFlag<struct PretendingName>;

// A length in blocks of about `wanted`. They start at aligned addresses, and the last is at least half as large.
class Blocks {
 public:
  Blocks(int64_t length, int64_t wanted, int64_t multiple = 32)
      : length_(length),
        size_(std::max<int64_t>(wanted / multiple, 1) * multiple),
        count_(std::max<int64_t>((length + size_ / 2) / size_, 1)) {}

  size_t count() const { return count_; }
  int64_t first(size_t index) const { return index * size_; }
  int64_t size(size_t index) const { return index + 1 < count_ ? size_ : length_ - first(index); }
  int64_t largest() const { return std::max(size(0), size(count_ - 1)); }

 private:
  int64_t length_, size_;
  size_t count_;
};

// Computes a piece. A dispatch mode sees that, but must not change it: it may have treated the whole otherwise, and it
// may be gone when the piece is computed again. Raises if it does.
at::Tensor as_piece(const std::string& name, c10::function_ref<at::Tensor()> compute);

enum class Split { kRows, kColumns };

// `mm`, or with a bias `addmm`.
struct Product {
  static std::optional<Product> of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

  at::Tensor run() const;
  at::Tensor run_as_block() const {
    return as_piece("aten::mm", [this] { return run(); });
  }
  // With a block of `a`, or with one of `b` that starts at column `first`.
  Product with_rows(at::Tensor block) const { return {bias, std::move(block), b, beta, alpha}; }
  Product with_columns(at::Tensor block, int64_t first) const;
  // The operands' bytes are not read. Blocks are views of their operand, or else dense copies.
  bool splits_exactly(Split split, const Blocks& blocks, bool copies_blocks, const std::string& folder) const;

  at::Tensor bias, a, b;
  c10::Scalar beta = 1, alpha = 1;
};

// Whether summing a tensor like this one over its last dimension can be split by rows, or over all others by columns.
bool sum_splits_exactly(const at::Tensor& like, Split split, const Blocks& blocks, const std::string& folder);

// A tensor for a proof to imitate: it has a layout and an alignment, and no bytes.
at::Tensor hollow(const Geometry& geometry, c10::Device device, size_t misalignment = 0);
at::Tensor hollow(const at::Tensor& like);

}  // namespace memkit::pieces
