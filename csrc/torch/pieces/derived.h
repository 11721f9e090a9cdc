// The matrices that are computed from the logits, any rows at a time.
#pragma once

#include "torch/ops/captured_call.h"
#include "torch/pieces/matrix.h"

namespace memkit::pieces {

// An operator that makes each row from the same row of its inputs.
class RowByRow final : public Matrix {
 public:
  using Change = std::function<at::Tensor(size_t, at::Tensor)>;

  RowByRow(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, const View& like);

  void add(size_t argument, View view);
  void add_rows(size_t argument, at::Tensor one_for_each) { per_row_.emplace_back(argument, std::move(one_for_each)); }
  // Of this argument the operator reads only the shape.
  void add_shape(size_t argument, const at::Tensor& like);
  // A GPU sums a row in an order that the row's address decides. From now on, each row is computed at an address like
  // the one that it has in the whole. `arguments` are those of the whole call.
  void keep_alignment(c10::ArrayRef<c10::IValue> arguments);

  // `change` may replace the tile of each input that is a matrix.
  std::vector<at::Tensor> run(const Rows& wanted, Change change = {}) const;
  at::Tensor read(const Rows& wanted) const override;

  ops::CapturedCall call;

 private:
  std::vector<at::Tensor> run_on_rows(const Rows& wanted, const Change& change) const;

  std::vector<std::pair<size_t, int64_t>> offsets_;  // For each operand whose alignment counts, its first element's.
  std::vector<std::pair<size_t, View>> views_;
  std::vector<std::pair<size_t, at::Tensor>> per_row_;
  std::optional<size_t> shape_only_;
  bool is_ragged_ = false;  // Whether its rows differ in alignment, and that counts.
};

// The gradient of a slice: its rows among rows of zeros.
class Padded final : public Matrix {
 public:
  at::Tensor read(const Rows& wanted) const override;

  std::optional<View> view;
  Rows places;  // For each row, its row in the view, or -1.
  int64_t first_column = 0;
};

// The rows of several views, one after another, as in the gradient of a loop over a batch's sequences.
class Stacked final : public Matrix {
 public:
  void add(View view);
  at::Tensor read(const Rows& wanted) const override;

 private:
  std::vector<View> views_;
  Rows ends_;  // Of each view's rows.
};

}  // namespace memkit::pieces
