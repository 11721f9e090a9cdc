// What an operator does to memory, and whether running it again gives the same bits: from its schema, its tags and
// `table.h`.
#pragma once

#include "torch/ops/arguments.h"

namespace memkit::ops {

enum class Listed { kNo, kByName, kByOverload };

// Whether the table has the operator under `fact`. Raises if it has no such fact.
Listed listed(const std::string& fact, const c10::OperatorName& name);

class Facts {
 public:
  explicit Facts(const c10::OperatorHandle& op);

  // Whether a call with these arguments writes the bytes of that one.
  bool writes_to(size_t argument, c10::ArrayRef<c10::IValue> arguments) const;
  // Whether that call, made again with the same settings and generator state, on any thread, gives the same bits.
  bool repeats(c10::ArrayRef<c10::IValue> arguments, c10::Device device) const;
  // Whether its first call on a thread times several algorithms, with far more memory than the chosen one takes.
  bool searches_for_algorithm(c10::Device device) const;

  bool random;
  std::optional<size_t> generator;  // The argument, if it takes one.
  bool leaves_uninitialized, reads_only_shapes, overwrites, multiplies_matrices;
  bool changes_shape;  // In place, and leaves the bytes alone.
  bool makes_results;  // Some are not declared aliases of an argument.
  bool is_view;

 private:
  enum class Write : uint8_t { kNever, kAlways, kInTraining };

  std::vector<Write> writes_;
  std::optional<size_t> training_, transposed_, indices_;  // Arguments.
  bool has_outside_state_, races_on_indices_, repeats_on_accelerator_, scans_, convolves_;
};

const Facts& facts_of(const c10::OperatorHandle& op);

// Whether it has no kernel of its own, so that what lies below autograd sees only the operators that it calls.
bool only_calls_others(const c10::OperatorHandle& op);

}  // namespace memkit::ops
