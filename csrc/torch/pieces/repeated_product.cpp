#include "torch/pieces/repeated_product.h"

#include <ATen/ops/empty.h>

#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/pieces/ports.h"
#include "torch/pieces/trials.h"

namespace memkit::pieces {
namespace {

// A loss and its gradients read the logits three or four times.
constexpr size_t kMostReadings = 8;

}  // namespace

RepeatedProduct::RepeatedProduct(split::Tiling tiling, size_t row_bytes, const std::string& folder)
    : tiling_(std::move(tiling)),
      call_(tiling_.split.op, tiling_.split.arguments, tiling_.split.device().type()),
      row_bytes_(row_bytes),
      stream_(current_stream(tiling_.split.device())) {
  auto& split = tiling_.split;
  const auto device = split.device();
  call_.arguments.clear();
  homes_.reserve(split.operands.size());
  for (auto& operand : split.operands) {
    // From an aligned address on, since the kernel may go by that.
    auto& geometry = operand.geometry;
    const int64_t skipped = geometry.offset - geometry.offset % (lazy::kAlignment / geometry.itemsize());
    geometry.offset -= skipped;
    const Geometry run{{int64_t(geometry.footprint().end / geometry.itemsize())}, {1}, skipped, geometry.dtype};
    const auto copy = lazy::guarded_if_lazy(run.over(lazy::storage_of(operand.tensor))).clone();
    auto& home = homes_.emplace_back(new_home(copy.nbytes(), device, folder));
    storing_.emplace_back(home, device, /*lag=*/copy.nbytes()).add(0, copy);
    operands_.push_back(copy.storage());
    ops::put(split.arguments, operand.position, operand.tensor = hollow(geometry, device));
  }
}

Range RepeatedProduct::bytes_of(size_t block) const {
  return {tiling_.borders[0][block] * row_bytes_, tiling_.borders[0][block + 1] * row_bytes_};
}

lazy::Window RepeatedProduct::compute(size_t block) {
  // The allocator would hand the memory out again while another stream was reading it.
  if (const auto stream = current_stream(tiling_.split.device()); stream != std::exchange(stream_, stream)) rest();
  if (latest_.bytes && latest_block_ == block) return latest_;
  latest_ = {};
  const auto& split = tiling_.split;
  fetches_ += operands_.empty();
  while (operands_.size() < homes_.size()) {
    const auto& home = homes_[operands_.size()];
    const auto bytes = at::empty({int64_t(home.value->nbytes)}, at::TensorOptions(c10::kByte).device(split.device()));
    operands_.push_back(Loading(home, 0, bytes).finish().storage());
  }
  const auto tile = tiling_.tile(block);
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < operands_.size(); ++i)
    tensors.push_back(TensorPort(split.operands[i].geometry.over(operands_[i])).take(tile.operands[i]));
  auto stack = split.call_of(tile, tensors);
  call_.run(stack);
  ++blocks_computed_, latest_block_ = block;
  return latest_ = {stack[0].toTensor().storage(), -int64_t(bytes_of(block).begin)};
}

lazy::Window RepeatedProduct::window(Range range) {
  ops::BareKernels bare;
  const auto& borders = tiling_.borders[0];
  size_t block = std::ranges::upper_bound(borders, int64_t(range.begin / row_bytes_)) - borders.begin() - 1;
  if (bytes_of(block).contains(range)) return compute(block);
  const auto joined = new_window(range, tiling_.split.device());
  for (; block + 1 < borders.size() && bytes_of(block).begin < range.end; ++block)
    lazy::copy_bytes(compute(block), joined, bytes_of(block).intersect(range));
  return joined;
}

void RepeatedProduct::rest() { storing_.clear(), operands_.clear(), latest_ = {}; }

bool RepeatedProduct::is_overused() const {
  return fetches_ > kMostReadings || blocks_computed_ > kMostReadings * tiling_.count();
}

void RepeatedProduct::store_in(tiers::Stored& home) {
  ops::BareKernels bare;
  Storing storing(home, tiling_.split.device(), /*lag=*/0);
  for (size_t block = 0; block < tiling_.count(); ++block) {
    const auto [begin, end] = bytes_of(block);
    storing.add(begin, compute(block).over(Geometry::contiguous({0}, c10::kByte).elements(begin, end)));
  }
}

}  // namespace memkit::pieces
