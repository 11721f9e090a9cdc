#include "torch/pieces/trial_numbers.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "torch/ops/bare_kernels.h"

namespace memkit::pieces {
namespace {

// Powers of two. Sums of such products neither overflow nor vanish in float16, and are not exact in float32.
constexpr int kLowestExponent = -14, kHighestExponent = 2;

at::Tensor uniform(int64_t count, double low, double high, const at::Generator& generator) {
  return at::empty({count}, c10::kDouble).uniform_(low, high, generator);
}

}  // namespace

at::Tensor wide_numbers(int64_t count, c10::ScalarType dtype, uint64_t seed) {
  ops::BareKernels bare;
  const auto generator = at::detail::createCPUGenerator(seed);
  const auto scales = uniform(count, kLowestExponent, kHighestExponent, generator).exp2_();
  return uniform(count, -2, 2, generator).mul_(scales).to(dtype);
}

void fill_rows_in_pairs(const at::Tensor& matrix, int sign) {
  const int64_t rows = matrix.size(0), length = matrix.size(1), half = length / 2;
  // Without this turn, two halves that are summed apart would cancel exactly, whatever order each is summed in.
  const int64_t turn = half * 5 / 13;
  const auto numbers = wide_numbers(rows + length, matrix.scalar_type(), sign + 2).to(matrix.device());
  auto fill = [&](int64_t column, int64_t count, int64_t first, double factor) {
    matrix.narrow(1, column, count).copy_(numbers.mul(factor).as_strided({rows, count}, {1, 1}, first));
  };
  fill(0, half, 0, 1);
  fill(half, half - turn, turn, sign);
  fill(2 * half - turn, turn, 0, sign);
  fill(2 * half, length % 2, 2 * half, 0x1p-10);  // A term with no partner must not drown the rounding error.
}

at::Tensor pointwise_numbers(int64_t first, int64_t count, c10::ScalarType dtype) {
  ops::BareKernels bare;
  if (c10::elementSize(dtype) != 2) return uniform(count, -2, 2, at::detail::createCPUGenerator(first + 1)).to(dtype);
  constexpr int64_t kOddStep = 40503;  // It visits every pattern of 16 bits, and neighbours are far apart.
  return at::arange(first, first + count, c10::kLong).mul_(kOddStep).to(c10::kShort).view(dtype).nan_to_num_(1, 1, 1);
}

}  // namespace memkit::pieces
