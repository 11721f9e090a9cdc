// A split while its rule is writing it. Arguments go by their names in the operator's schema.
#pragma once

#include "torch/split/split.h"

namespace memkit::split {

class Draft : public Split {
 public:
  struct NamedCut {
    const char* name;
    int64_t dim, scale = 1;  // A negative `dim` counts from the last, as broadcasting does.
  };

  Draft(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

  bool is(const char* fact) const;
  bool has(const char* name) const { return op.schema().argumentIndexWithName(name).has_value(); }
  size_t index_of(const char* name) const { return *op.schema().argumentIndexWithName(name); }
  const c10::IValue& argument(const char* name) const { return arguments[index_of(name)]; }
  std::optional<size_t> operand_named(const char* name) const;
  // Zero if there is no such operand, or it has no such dimension.
  int64_t dims_of(const char* name) const;
  int64_t size(const char* name, int64_t dim) const;
  int64_t itemsize() const { return operands[0].geometry.itemsize(); }
  bool wants(size_t result) const { return argument("output_mask").toBoolList().get(result); }

  // An operand that is missing, or is broadcast along the axis, is left whole.
  Axis& add_axis(int64_t length, int64_t multiple, std::initializer_list<NamedCut> cuts, std::vector<Cut> results);
  void cut(Axis& axis, size_t operand, int64_t dim, int64_t scale = 1);
  // Cuts all operands and all results along one of their dimensions.
  Axis& add_common_axis(int64_t length, int64_t dim, int64_t result_dim);
  // The terms of its sums cancel, so that a proof shows their order in any type.
  void pair(std::initializer_list<NamedCut> alike, NamedCut opposite);
  void ignore_values_of(const char* name);
  // A CPU's kernel gives each thread whole indices of the axes, so a tile with too few would leave threads idle.
  void keep_threads_busy();

  bool is_regular = true;
};

// Tiles begin at multiples of this along a long axis, so that kernels find their blocks and their alignment again.
inline int64_t usual_multiple(int64_t length) { return length >= 1024 ? 64 : 1; }

using Drafts = std::vector<Draft>;

// In elements.cpp.
Drafts pointwise(Draft), concatenation(Draft), padding(Draft), slice_gradient(Draft), gathering(Draft),
    embedding(Draft), embedding_gradient(Draft);
// In rows.cpp.
Drafts softmax(Draft), reduction(Draft), row_norm(Draft), row_norm_gradients(Draft), group_norm(Draft),
    batch_norm(Draft), picked_loss_gradient(Draft);
// In products.cpp.
Drafts product(Draft), attention(Draft);
// In images.cpp.
Drafts convolution(Draft), convolution_gradients(Draft), planes(Draft);

}  // namespace memkit::split
