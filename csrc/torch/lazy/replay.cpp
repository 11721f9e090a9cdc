#include "torch/lazy/replay.h"

#include <ATen/ops/empty.h>

#include <future>

#include "torch/lazy/draws.h"

namespace memkit::lazy {
namespace {

Interval interval_in(const Geometry& geometry, Range bytes) {
  const auto [first, last] = elements_in(geometry, bytes);
  return {first, last - first};
}

// The part of an operand that a tile reads. One without dimensions is in no tile.
Geometry place_in(const split::Split& split, const split::Tile& tile, Position position, const Geometry& whole) {
  const auto found = std::ranges::find(split.operands, position, &split::Operand::position);
  if (found == split.operands.end()) return whole;
  auto place = tile.operands[found - split.operands.begin()].place;
  place.offset += whole.offset;
  return place;
}

}  // namespace

std::pair<int64_t, int64_t> elements_in(const Geometry& geometry, Range bytes) {
  const size_t size = geometry.itemsize();
  return {bytes.begin / size - geometry.offset, (bytes.end + size - 1) / size - geometry.offset};
}

Range part_to_compute(const Step& step, Range needed, bool sliceable) {
  Range whole = step.target.footprint(), part = whole.intersect(needed);
  if (part.empty()) return {};
  if (!sliceable) return whole;
  const auto wanted = interval_in(step.target, part), elements = step.slices ? step.slices->widened(wanted) : wanted;
  return step.target.elements(elements.first, elements.end()).footprint();
}

std::vector<Slice> slices_of(const Step& step, Range part) {
  std::vector<Slice> slices;
  if (!step.slices) {
    auto matching = [&](const Geometry& geometry) {
      if (part == step.target.footprint() || geometry.sizes.empty()) return geometry;
      const auto [first, last] = elements_in(step.target, part);
      return geometry.elements(first, last);
    };
    auto& slice = slices.emplace_back(Slice{matching(step.target)});
    for (const auto& source : step.sources) slice.sources.push_back(matching(source.geometry));
    return slices;
  }
  const auto& split = step.slices->split();
  for (auto& [tile, elements] : step.slices->cover(interval_in(step.target, part))) {
    auto& slice = slices.emplace_back(Slice{step.written ? place_in(split, tile, *step.written, step.target)
                                                         : step.target.elements(elements.first, elements.end())});
    for (const auto& source : step.sources)
      slice.sources.push_back(place_in(split, tile, source.position, source.geometry));
    slice.tile = std::move(tile);
  }
  return slices;
}

at::Tensor replay(const Step& step, const Slice& slice, c10::Device device, const Window& target,
                  c10::function_ref<const Window&(const Value&, Range)> window_of) {
  if (step.call.random && step.sliceable) {
    ops::SettingsGuard as_they_were(step.call.settings);
    const auto [first, last] = elements_in(step.target, slice.target.footprint());
    return draw_elements(step, target, first, last), at::Tensor();
  }
  auto stack = copy_arguments(step.call.arguments);
  for (size_t i = 0; i < step.sources.size(); ++i) {
    const auto& [source, part] = std::tie(step.sources[i], slice.sources[i]);
    put(stack, source.position,
        source.value && part.numel() > 0
            ? window_of(*source.value, part.footprint()).over(part)
            : at::empty({}, at::TensorOptions(part.dtype).device(device)).expand(part.sizes));
  }
  if (step.written) put(stack, *step.written, target.over(slice.target));
  if (slice.tile) step.slices->split().adapt(*slice.tile, stack);
  step.call.run(stack);
  if (step.written) return {};
  const auto& result = stack[step.result];
  return result.isList() ? result.toListRef()[0].toTensor() : result.toTensor();
}

at::Tensor with_its_threads(const Step& step, c10::function_ref<at::Tensor()> work) {
  if (step.call.settings.has_these_threads()) return work();
  return std::async(std::launch::async, [&] { return BareKernels(), work(); }).get();
}

}  // namespace memkit::lazy
