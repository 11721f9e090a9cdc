#include "torch/pieces/trial_numbers.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "torch/ops/bare_kernels.h"
#include "torch/part.h"

namespace memkit::pieces {
namespace {

// Powers of two. Sums of such products neither overflow nor vanish in float16, and are not exact in float32.
constexpr int kLowestExponent = -14, kHighestExponent = 2;

at::Tensor uniform(int64_t count, double low, double high, const at::Generator& generator) {
  return at::empty({count}, c10::kDouble).uniform_(low, high, generator);
}

at::Tensor wide_numbers(int64_t count, c10::ScalarType dtype, uint64_t seed) {
  const auto generator = at::detail::createCPUGenerator(seed);
  const auto scales = uniform(count, kLowestExponent, kHighestExponent, generator).exp2_();
  return uniform(count, -2, 2, generator).mul_(scales).to(dtype);
}

// A tensor of any size is filled from a table of so many numbers.
constexpr int64_t kPeriod = 1 << 16;

at::Tensor two_periods(const at::Tensor& numbers, c10::Device device) { return at::cat({numbers, numbers}).to(device); }

// For each dimension, how far its indices are apart in the table. No two are alike, so that no two rows are.
c10::DimVector steps_for(const at::Tensor& tensor) {
  c10::DimVector steps(tensor.dim());
  for (int64_t step = 1; int64_t dim : dims_by_stride(Geometry::of(tensor)))
    steps[dim] = std::exchange(step, 2 * step + 1);
  return steps;
}

void spread(const at::Tensor& table, const at::Tensor& target, c10::IntArrayRef steps, int64_t first) {
  if (target.numel() == 0) return;
  auto reach_of = [&](int64_t dim) { return (target.size(dim) - 1) * steps[dim]; };
  int64_t reach = 0, longest = 0;
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    reach += reach_of(dim);
    if (reach_of(dim) > reach_of(longest)) longest = dim;
  }
  if (reach < kPeriod) return void(target.copy_(table.as_strided(target.sizes(), steps, first % kPeriod)));
  const int64_t size = target.size(longest), half = size / 2;
  spread(table, target.narrow(longest, 0, half), steps, first);
  spread(table, target.narrow(longest, half, size - half), steps, first + half * steps[longest]);
}

}  // namespace

void fill_for_sums(const at::Tensor& tensor, std::optional<int64_t> paired_dim, int sign, uint64_t seed) {
  const auto table = two_periods(wide_numbers(kPeriod, tensor.scalar_type(), seed + 1), tensor.device());
  const auto steps = steps_for(tensor);
  if (!paired_dim) return spread(table, tensor, steps, 0);
  const int64_t length = tensor.size(*paired_dim), half = length / 2;
  // Without this turn, two halves that are summed apart would cancel exactly, whatever order each is summed in.
  const int64_t turn = half * 5 / 13;
  auto fill = [&](int64_t index, int64_t count, int64_t first, double factor) {
    spread(table.mul(factor), tensor.narrow(*paired_dim, index, count), steps, first * steps[*paired_dim]);
  };
  fill(0, half, 0, 1);
  fill(half, half - turn, turn, sign);
  fill(2 * half - turn, turn, 0, sign);
  fill(2 * half, length % 2, 2 * half, 0x1p-10);  // A term with no partner must not drown the rounding error.
}

void fill_for_elements(const at::Tensor& tensor, int64_t bound, uint64_t seed) {
  const auto dtype = tensor.scalar_type();
  const auto numbers = c10::isIntegralType(dtype, /*includeBool=*/true)
                           ? uniform(kPeriod, 0, bound, at::detail::createCPUGenerator(seed + 1)).floor_().to(dtype)
                           : pointwise_numbers(seed, kPeriod, dtype);
  spread(two_periods(numbers, tensor.device()), tensor, steps_for(tensor), 0);
}

at::Tensor pointwise_numbers(int64_t first, int64_t count, c10::ScalarType dtype) {
  ops::BareKernels bare;
  if (c10::elementSize(dtype) != 2) return uniform(count, -2, 2, at::detail::createCPUGenerator(first + 1)).to(dtype);
  constexpr int64_t kOddStep = 40503;  // It visits every pattern of 16 bits, and neighbours are far apart.
  return at::arange(first, first + count, c10::kLong).mul_(kOddStep).to(c10::kShort).view(dtype).nan_to_num_(1, 1, 1);
}

at::Tensor extreme_numbers(int64_t operand, int64_t count, c10::ScalarType dtype) {
  if (!c10::isFloatingType(dtype)) return pointwise_numbers(operand, count, dtype);
  constexpr double kNumbers[] = {0.0, -0.0, 1, -1, 17.3, -17.3, 90.1, -90.1, 1e30, -1e30, 1e-40, INFINITY, -INFINITY};
  const auto numbers = at::empty({count}, c10::kDouble);
  const int64_t repeats = std::pow(std::size(kNumbers), operand % 3);
  for (int64_t i = 0; i < count; ++i)
    numbers.mutable_data_ptr<double>()[i] = kNumbers[i / repeats % std::size(kNumbers)];
  return numbers.to(dtype);
}

}  // namespace memkit::pieces
