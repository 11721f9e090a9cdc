// Matrices that are never held whole: the logits, all that is computed from them row by row, and the gradients of
// those.
//
// The head's product is computed once. It is kept either whole, or block by block off the device. Everything after it
// is a recorded operator, which computes any rows on request from the same rows of its inputs. To the program each is
// an ordinary lazy tensor.
#pragma once

#include <numeric>

#include "torch/lazy/tensor.h"
#include "torch/pieces/copies.h"
#include "torch/pieces/product.h"
#include "torch/pool/source.h"

namespace memkit::pieces {

using Rows = std::vector<int64_t>;

inline Rows span(int64_t first, int64_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

class Logits;

class Matrix {
 public:
  virtual ~Matrix() = default;
  // Contiguous. It may be a view of the logits, so it must not be written.
  virtual at::Tensor read(const Rows& wanted) const = 0;

  // The few rows that are computed at once.
  Blocks tiles() const { return tiles_of(rows); }
  static Blocks tiles_of(int64_t rows) { return {rows, rows / 128, 8}; }
  // The many that one product takes.
  static Blocks blocks_of(int64_t length) { return {length, std::max<int64_t>(length / 8, 64)}; }

  void add_sources_of(const std::shared_ptr<Matrix>& input);

  int64_t rows = 0, columns = 0;
  c10::ScalarType dtype{};
  c10::Device device = c10::kCPU;
  std::string folder;
  std::vector<std::shared_ptr<Logits>> sources;
  Rows source_rows;                         // For each row, the first of the logits' that it depends on.
  std::optional<tiers::Stored> by_columns;  // A copy off the device, with one block of columns after another.
};
using MatrixPtr = std::shared_ptr<Matrix>;

class Logits final : public Matrix, public pool::Evictable {
 public:
  at::Tensor read(const Rows& wanted) const override;
  // Gives up the whole, and if any tensor but one depends on it, keeps a copy off the device.
  at::Tensor give_up_whole();
  void store_whole();
  const void* idle_block() const override;
  void evict() override;

  at::Tensor whole;
  tiers::Stored away;
  std::shared_ptr<pool::Account> account;  // The budget that all work on it is charged to, if any.
  int tensors = 0;                         // The storages that depend on it.

 private:
  at::Tensor load_run(int64_t first, int64_t count) const;

  mutable std::unique_ptr<Loading> ahead_;
  mutable int64_t latest_end_ = -1;  // The row after those that were loaded last.
};

// A tensor that is some rows of a matrix, in order, and the same columns of each.
struct View {
  static std::optional<View> of(const at::Tensor& tensor);

  at::Tensor read(const Rows& wanted) const;
  at::Tensor read(int64_t first, int64_t count) const;
  bool is_all() const { return int64_t(rows.size()) == matrix->rows && columns == matrix->columns; }

  MatrixPtr matrix;
  Rows rows;
  int64_t first_column, columns;
};

// The matrix behind a tensor that has no bytes, or null.
MatrixPtr matrix_of(const at::Tensor& tensor);
void set_matrix(const at::Tensor& tensor, MatrixPtr matrix);
at::Tensor tensor_of(MatrixPtr matrix, c10::IntArrayRef sizes);

tiers::Stored new_home(const Matrix& matrix);

// Carries out an operator on such tensors, below autograd. False if it has no method or no proof. In rules.cpp.
bool run_in_pieces(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace memkit::pieces
