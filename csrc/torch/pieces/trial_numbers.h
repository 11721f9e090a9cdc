// The numbers on which a split is tried. They are always the same, and come from no generator of the user's.
//
// Ordinary random numbers make a weak trial. In half precision their sum is nearly exact in any order, and rounding the
// result hides what difference is left. So the terms of a trial's sums have many magnitudes, and cancel in pairs. What
// such a sum leaves is only its rounding error, which changes with the order of the terms and shows in any type.
#pragma once

#include <ATen/core/Tensor.h>

namespace memkit::pieces {

// Fills a tensor with numbers of both signs and many magnitudes. Along `paired_dim`, its second half is the first in
// another order, times `sign`. So it sums to nothing with a sign of -1, and so does its product with one whose sign
// is 1.
void fill_for_sums(const at::Tensor& tensor, std::optional<int64_t> paired_dim, int sign, uint64_t seed);
// Fills it with `pointwise_numbers`, or if it holds integers, with some below `bound`.
void fill_for_elements(const at::Tensor& tensor, int64_t bound, uint64_t seed);

// For a pointwise operator, on the CPU: `count` numbers from `first` on. In a type of two bytes, each 65,536 of them
// hold every finite value.
at::Tensor pointwise_numbers(int64_t first, int64_t count, c10::ScalarType dtype);
// Zeros of both signs, infinities and the like. Those of the first three operands meet in every combination.
at::Tensor extreme_numbers(int64_t operand, int64_t count, c10::ScalarType dtype);

}  // namespace memkit::pieces
