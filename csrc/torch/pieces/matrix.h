// Tensors that are never held whole: the logits, all that is computed from them row by row, and the gradients of those.
//
// Each is a value of the deferred graph, whose leaves are the logits. To the program it is an ordinary lazy tensor.
//
//   logits.h      the head's product, and `head.h`, which decides how that is held
//   matrix.cpp    reading a matrix in tiles, and making it whole
//   provider.cpp  what a lazy tensor sees of it
//   follow.cpp    the operators that make another one
//   consume.cpp   those that read it tile by tile, and make a small result
#pragma once

#include "torch/pieces/logits.h"
#include "torch/pieces/ports.h"

namespace memkit::pieces {

struct Matrix : Rows {
  static std::shared_ptr<Matrix> of(const std::shared_ptr<Logits>& logits);

  // It may be the logits' own memory, so it must not be written.
  lazy::Window read(Range range) const;
  // A few rows at a time.
  void read_into(const lazy::Window& destination, Range range) const;
  // Frees what its logits keep for further reads.
  void rest() const;
  // In the memory of the logits, where it can. If that fails halfway, the matrix still has all its values.
  c10::Storage compute_whole();

  lazy::ValuePtr value;
  std::vector<std::shared_ptr<Logits>> sources;
  std::optional<tiers::Stored> by_columns{};  // A copy off the device, with one block of columns after another.
};
using MatrixPtr = std::shared_ptr<Matrix>;

// Tiles of a tensor that lies in the matrix.
class MatrixPort final : public Port {
 public:
  explicit MatrixPort(const Matrix& matrix) : matrix_(matrix) {}
  ~MatrixPort() override { matrix_.rest(); }

  at::Tensor take(const Part& part) override;

 private:
  const Matrix& matrix_;
};

// A leaf of `nbytes` for memory that nobody writes any more. That may be a cell's.
lazy::ValuePtr leaf_over(lazy::Window window, size_t nbytes);

// The matrix behind a tensor that has no bytes, or null.
MatrixPtr matrix_of(const at::Tensor& tensor);
// Whether the tensor is some of its matrix's rows in order, or parts of them, so that a few of its rows need few.
bool lies_in_rows(const at::Tensor& tensor);
void set_matrix(const at::Tensor& tensor, MatrixPtr matrix);
at::Tensor tensor_of(MatrixPtr matrix, const Geometry& geometry);

// The split of `sum` over these dimensions. The tensor must have another.
split::Split split_of_sum(const at::Tensor& tensor, c10::IntArrayRef dims);

// These carry out an operator on such tensors, below autograd. Nothing, if it has no rule or no proof.
using Results = std::optional<torch::jit::Stack>;
Results follow(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
Results consume(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace memkit::pieces
