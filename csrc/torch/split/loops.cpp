#include "torch/split/loops.h"

#include <ATen/Parallel.h>

#include "torch/ops/facts.h"

namespace memkit::split {
namespace {

// The widest vector loop takes so many bytes of an operand at a time, and so at most as many elements.
constexpr int64_t kWidestLoop = 128;
// Fewer elements than this do not get a thread of their own.
constexpr int64_t kGrain = 32768;

int64_t share_of_each_thread(int64_t numel, int threads) {
  return at::divup(numel, std::min<int64_t>(threads, at::divup(numel, kGrain)));
}

struct Loop {
  enum Stride { kScalar, kRepeating, kDense, kWithGaps };

  int64_t length = 1;
  std::vector<Stride> strides{};
};

Loop innermost_loop(c10::ArrayRef<Geometry> geometries, c10::IntArrayRef order) {
  const auto& sizes = geometries[0].sizes;
  auto stride_of = [&](const Geometry& geometry, int64_t dim) {
    dim -= sizes.size() - geometry.sizes.size();
    return dim < 0 || geometry.sizes[dim] == 1 ? 0 : geometry.strides[dim];
  };
  Loop loop;
  std::optional<int64_t> inner;
  for (int64_t dim : order) {
    if (sizes[dim] == 1) continue;
    auto goes_on = [&](const Geometry& each) { return stride_of(each, dim) == loop.length * stride_of(each, *inner); };
    if (inner && !std::ranges::all_of(geometries, goes_on)) break;
    inner = inner.value_or(dim), loop.length *= sizes[dim];
  }
  for (const auto& geometry : geometries) {
    const int64_t stride = inner ? stride_of(geometry, *inner) : 0;
    loop.strides.push_back(geometry.footprint().size() == geometry.itemsize() ? Loop::kScalar
                           : stride == 0                                      ? Loop::kRepeating
                           : stride == 1                                      ? Loop::kDense
                                                                              : Loop::kWithGaps);
  }
  return loop;
}

}  // namespace

std::optional<Tails> tails_of(const c10::OperatorHandle& op) {
  const auto& name = op.operator_name();
  auto has = [&](const char* fact) { return ops::listed(fact, name) != ops::Listed::kNo; };
  if (ops::facts_of(op).random || has("reduces_lists") ||
      std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out))
    return std::nullopt;
  if (has("rounds_anywhere")) return Tails::kNowhere;
  if (has("takes_lists")) return name.name.starts_with("aten::_fused_") ? Tails::kAtTheEnd : Tails::kAtEachThreadsEnd;
  if (has("arithmetic") || has("pointwise") || has("loops_plainly")) return Tails::kAtEachThreadsEnd;
  return std::nullopt;
}

Borders flat_borders(int64_t numel, int64_t longest, Tails tails, int threads) {
  const bool by_thread = tails == Tails::kAtEachThreadsEnd;
  const int64_t share = by_thread ? share_of_each_thread(numel, threads) : numel;
  longest = std::max<int64_t>(longest / kWidestLoop, 1) * kWidestLoop;
  Borders borders{0};
  for (int64_t first = 0; first < numel; borders.push_back(first)) {
    const int64_t length = std::min(longest, std::min((first / share + 1) * share, numel) - first);
    // A tile's own shares must be whole vector loops, unless it is short enough to run on one thread.
    const int64_t even = length >= threads * kGrain ? threads * kGrain : length > kGrain ? kGrain : 1;
    first += by_thread ? length / even * even : length;
  }
  return borders;
}

bool loops_alike(c10::ArrayRef<Geometry> whole, c10::ArrayRef<Geometry> tile, int threads) {
  const auto order = dims_by_stride(whole[0]);
  const Loop in_whole = innermost_loop(whole, order), in_tile = innermost_loop(tile, order);
  const int64_t width = kWidestLoop / std::ranges::min(whole, {}, &Geometry::itemsize).itemsize();
  const bool has_no_tails = in_whole.length % width == 0 && in_tile.length % width == 0;
  // An operand of another type is copied first, which may make the loops longer.
  const bool has_one_type = std::ranges::count(whole, whole[0].dtype, &Geometry::dtype) == std::ssize(whole);
  const int64_t unit = has_no_tails ? width : in_whole.length;
  return in_whole.strides == in_tile.strides && (has_no_tails || (has_one_type && in_tile.length == unit)) &&
         share_of_each_thread(whole[0].numel(), threads) % unit == 0 &&
         share_of_each_thread(tile[0].numel(), threads) % unit == 0;
}

}  // namespace memkit::split
