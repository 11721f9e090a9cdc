// How an operator treats a matrix in pieces: it makes another such matrix, or reads it tile by tile.
#pragma once

#include "torch/pieces/derived.h"

namespace memkit::pieces {

// Nothing, if there is no method or no proof.
using Results = std::optional<std::vector<at::Tensor>>;

class Rule {
 public:
  Rule(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) : op_(op), arguments_(arguments) {}

  Results apply();

 private:
  const at::Tensor& tensor(size_t argument) const { return arguments_[argument].toTensor(); }
  std::optional<size_t> index_of(const char* name) const {
    const auto index = op_.schema().argumentIndexWithName(name);
    return index ? std::optional<size_t>(*index) : std::nullopt;
  }
  const c10::IValue& argument(const char* name) const { return arguments_[*index_of(name)]; }

  // rules.cpp: operators that keep rows apart.
  bool is_over_last_dim() const;
  std::shared_ptr<RowByRow> start() const;
  Results finish(std::shared_ptr<RowByRow> matrix) const;
  Results pointwise() const;
  bool rounds_alike(const RowByRow& matrix, bool into_real) const;
  Results reduced() const;
  Results padded() const;
  Results stacked() const;

  // targets.cpp: the losses that pick a column of each row, and their gradients.
  bool has_targets() const;
  Results picked_loss() const;
  Results picked_gradient() const;
  Results gathered_gradient() const;

  // head_gradients.cpp: sums over all rows, and matrix products.
  Results column_sums() const;
  Results product() const;

  const c10::OperatorHandle& op_;
  const c10::ArrayRef<c10::IValue> arguments_;
  at::Tensor like_;  // The first operand that is in pieces.
  std::optional<View> view_;
};

// With another last size, or with none.
inline std::vector<int64_t> with_last(c10::IntArrayRef sizes, std::optional<int64_t> last) {
  auto result = sizes.vec();
  result.pop_back();
  if (last) result.push_back(*last);
  return result;
}

}  // namespace memkit::pieces
