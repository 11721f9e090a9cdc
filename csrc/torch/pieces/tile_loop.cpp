#include "torch/pieces/tile_loop.h"

#include <ATen/ops/empty_strided.h>

#include <map>

#include "torch/ops/dispatch_modes.h"
#include "torch/pieces/proofs.h"
#include "torch/writes/digest.h"

namespace memkit::pieces {
namespace {

using split::Split;
using split::Tile;

torch::jit::Stack call_kernel(const Split& split, const Tile& tile, c10::ArrayRef<at::Tensor> tensors) {
  torch::jit::Stack stack;
  auto run = [&] {
    stack = split.call_of(tile, tensors);
    split.op.callBoxed(stack);
    return stack[0].isTensor() ? stack[0].toTensor() : at::Tensor();
  };
  // To see whether a dispatch mode changes a result, the kernel runs twice.
  split.op.schema().is_mutable() ? run() : as_piece(split.op.schema().name(), run);
  return stack;
}

const split::Cut* cut_of(const split::Axis& axis, size_t result) {
  const auto found = std::ranges::find(axis.results, result, &split::Cut::tensor);
  return found == axis.results.end() ? nullptr : &*found;
}

// None if no axis cuts the result.
std::optional<Geometry> whole_of(const Split& split, size_t result, const c10::IValue& of_tile) {
  if (!of_tile.isTensor() || !of_tile.toTensor().defined() || of_tile.toTensor().numel() == 0 ||
      std::ranges::none_of(split.axes, [&](const auto& axis) { return cut_of(axis, result); }))
    return std::nullopt;
  if (split.result && !split.merges_dims) return split.result;
  const auto model = Geometry::of(of_tile.toTensor());
  auto sizes = model.sizes;
  for (const auto& axis : split.axes) {
    const auto* cut = cut_of(axis, result);
    TORCH_CHECK(!cut || cut->dim < std::ssize(sizes), "a tile of ", split.op.schema().name(), " lacks a dimension.");
    if (cut) sizes[cut->dim] = axis.length * cut->scale;
  }
  const auto whole = dense_like(model, sizes);
  TORCH_CHECK(whole, "a tile of ", split.op.schema().name(), " is not dense.");
  return whole;
}

void give_result(const Split& split, const Tile& tile, size_t result, const Geometry& whole, at::Tensor tensor,
                 Port& port) {
  Box box = all_of(whole);
  for (size_t index = 0; index < split.axes.size(); ++index) {
    const auto& axis = split.axes[index];
    const Interval interval = tile.intervals[index];
    const auto* cut = cut_of(axis, result);
    if (!cut && interval.first > 0) return;  // An earlier tile has given the same.
    if (!cut) continue;
    const int64_t count = interval.count * cut->scale;
    box[cut->dim] = {interval.first * cut->scale, count};
    if (tensor.size(cut->dim) != count)
      tensor = tensor.narrow(cut->dim, axis.margin ? axis.margin(interval) : 0, count);
  }
  port.give(Part(whole, std::move(box)), tensor);
}

}  // namespace

void for_each_tile(size_t count, c10::function_ref<Tile(size_t)> tile_at, const Ports& ports,
                   c10::function_ref<void(const Tile&, c10::ArrayRef<at::Tensor>)> compute) {
  std::vector<at::Tensor> tensors(ports.size());
  std::optional<Tile> next = tile_at(0);
  for (size_t i = 0; i < ports.size(); ++i) ports[i]->prepare(next->operands[i]);
  for (size_t index = 1; next; ++index) {
    const Tile tile = *std::exchange(next, index < count ? std::optional(tile_at(index)) : std::nullopt);
    auto changes = [&](size_t i) { return !next || next->operands[i].box != tile.operands[i].box; };
    for (size_t i = 0; i < ports.size(); ++i)
      if (!tensors[i].defined()) tensors[i] = ports[i]->take(tile.operands[i]);
    for (size_t i = 0; i < ports.size(); ++i)
      if (next && changes(i)) ports[i]->prepare(next->operands[i]);
    compute(tile, tensors);
    for (size_t i = 0; i < ports.size(); ++i)
      if (changes(i)) ports[i]->give(tile.operands[i], std::exchange(tensors[i], {}));
  }
}

torch::jit::Stack run_split(const split::Tiling& tiling, const Ports& operands, MakePort make_port) {
  const auto& split = tiling.split;
  const size_t count = split.op.schema().is_mutable() ? 0 : split.op.schema().returns().size();
  torch::jit::Stack uncut(split.op.schema().returns().size());
  std::vector<std::optional<Geometry>> wholes(count);
  Ports ports(count);
  bool is_first = true;
  auto compute = [&](const Tile& tile, c10::ArrayRef<at::Tensor> tensors) {
    const auto results = call_kernel(split, tile, tensors);
    for (size_t result = 0; result < count; ++result) {
      if (is_first && split.makes(result) && (wholes[result] = whole_of(split, result, results[result]))) {
        ports[result] = make_port(result, *wholes[result]);
      } else if (is_first && split.makes(result)) {
        uncut[result] = results[result];
      }
      if (ports[result]) give_result(split, tile, result, *wholes[result], results[result].toTensor(), *ports[result]);
    }
    is_first = false;
  };
  for_each_tile(tiling.count(), [&](size_t index) { return tiling.tile(index); }, operands, compute);
  return uncut;
}

torch::jit::Stack run_split(const split::Tiling& tiling, const Ports& operands) {
  std::map<size_t, at::Tensor> wholes;
  auto results = run_split(tiling, operands, [&](size_t result, const Geometry& whole) {
    const auto options = at::TensorOptions(whole.dtype).device(tiling.split.device());
    wholes[result] = at::empty_strided(whole.sizes, whole.strides, options);
    return std::make_unique<TensorPort>(wholes[result], /*reads=*/false, /*writes=*/true);
  });
  for (auto& [result, whole] : wholes) results[result] = std::move(whole);
  return results;
}

Ports ports_of_tensors(const Split& split) {
  Ports ports;
  for (const auto& operand : split.operands)
    ports.push_back(std::make_unique<TensorPort>(operand.tensor, operand.reads, operand.writes));
  return ports;
}

at::Tensor as_piece(const std::string& name, c10::function_ref<at::Tensor()> compute) {
  if (!ops::is_under_dispatch_mode() || Pretending::active) return compute();
  auto digest_of = [](const at::Tensor& piece) {
    return writes::Digest(piece.storage(), Geometry::of(piece).footprint());
  };
  const auto plain = (ops::WithoutDispatchModes(), digest_of(compute()));
  const auto piece = compute();
  ops::WithoutDispatchModes unseen;
  at::Tensor differed;
  TORCH_CHECK(Geometry::of(piece).footprint() == plain.range() && plain.matches(piece.storage(), differed) &&
                  !(differed.defined() && differed.item<bool>()),
              "memkit cannot run ", name,
              " in pieces under a dispatch mode that changes its result. Give a larger budget.");
  return piece;
}

}  // namespace memkit::pieces
