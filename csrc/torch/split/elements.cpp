// The rules of pointwise operators, and of those that only move elements.
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/where.h>

#include "torch/split/draft.h"
#include "torch/split/loops.h"

namespace memkit::split {
namespace {

std::optional<c10::DimVector> broadcast_sizes(const Draft& draft) {
  c10::DimVector sizes;
  for (const auto& operand : draft.operands) {
    if (!at::are_expandable(sizes, operand.geometry.sizes)) return std::nullopt;
    sizes = at::infer_size_dimvector(sizes, operand.geometry.sizes);
  }
  return sizes;
}

std::optional<c10::ScalarType> requested_type(const Draft& draft) {
  return draft.has("dtype") ? draft.argument("dtype").toOptional<c10::ScalarType>() : std::nullopt;
}

// Apart from a mask's.
bool has_one_type(const Draft& draft) {
  auto type = requested_type(draft);
  for (const auto& operand : draft.operands) {
    const auto& name = draft.op.schema().arguments()[operand.position.argument].name();
    if (name == "mask" || name == "condition") continue;
    if (type && type != operand.geometry.dtype) return false;
    type = operand.geometry.dtype;
  }
  return true;
}

bool is_rounded_once(const Draft& draft) {
  auto is_floating = [](const Operand& operand) { return c10::isFloatingType(operand.geometry.dtype); };
  if (!std::ranges::all_of(draft.operands, is_floating) ||
      !c10::isFloatingType(requested_type(draft).value_or(c10::kFloat)))
    return false;
  return draft.is("moves_elements") || (draft.is("arithmetic") && has_one_type(draft) &&
                                        (!draft.has("alpha") || draft.argument("alpha").toScalar().equal(1)));
}

void add_flat_axis(Draft& draft, Tails tails) {
  const int64_t numel = draft.operands[0].geometry.numel();
  for (auto& operand : draft.operands) operand.geometry = operand.geometry.elements(0, numel);
  draft.merges_dims = true;
  draft.add_common_axis(numel, 0, 0).borders = [=, threads = at::get_num_threads()](int64_t longest) {
    return flat_borders(numel, longest, tails, threads);
  };
}

bool loops_as_the_whole(const Split& split, const Tile& tile) {
  std::vector<Geometry> whole{split.result.value_or(split.operands[0].geometry)};
  Box box = all_of(whole[0]);
  for (size_t axis = 0; axis < split.axes.size(); ++axis) box[split.axes[axis].results[0].dim] = tile.intervals[axis];
  std::vector<Geometry> part{Part(whole[0], box).packed};
  for (size_t i = 0; i < split.operands.size(); ++i)
    whole.push_back(split.operands[i].geometry), part.push_back(tile.operands[i].packed);
  return loops_alike(whole, part, at::get_num_threads());
}

// The indices of `place` that lie in `interval`, counted from its first.
Interval share_of(Interval place, Interval interval) {
  auto within = [&](int64_t index) { return std::clamp<int64_t>(index - place.first, 0, place.count); };
  return {within(interval.first), within(interval.end()) - within(interval.first)};
}

// Along the dimension that was sliced, a tile has its share of the gradient, or none of it.
void add_sliced_axis(Draft& draft, int64_t dim, int64_t length) {
  auto bound = [&](const char* name) {
    const int64_t index = draft.argument(name).toInt();
    return std::clamp<int64_t>(index < 0 ? index + length : index, 0, length);
  };
  const Interval place{bound("start"), bound("end") - bound("start")};
  if (place.count != draft.size("grad_output", dim)) return;
  auto& axis = draft.add_axis(length, 1, {}, {{0, dim}});
  axis.reach = [=](Interval interval, std::vector<Box>& boxes) { boxes[0][dim] = share_of(place, interval); };
  axis.rewrite = [=, sizes = draft.index_of("input_sizes"), start = draft.index_of("start"),
                  end = draft.index_of("end")](Interval interval, ops::Arguments& call) {
    const Interval inside = share_of(interval, place);
    call[sizes].toList().set(dim, interval.count);
    call[start] = inside.first, call[end] = inside.end();
  };
}

void set_sizes(Draft& draft, c10::DimVector sizes) {
  draft.result_bytes = c10::multiply_integers(sizes) * draft.itemsize();
  draft.result_sizes = std::move(sizes);
}

}  // namespace

Drafts pointwise(Draft draft) {
  const auto sizes = broadcast_sizes(draft);
  const auto first = draft.operands[0].tensor;
  const bool in_place = draft.op.schema().is_mutable();
  if (!sizes || (in_place && (!draft.operands[0].writes || first.sizes() != c10::IntArrayRef(*sizes))) ||
      (draft.has("pin_memory") && draft.argument("pin_memory").toOptional<bool>().value_or(false)))
    return {};
  // A loss is pointwise until it is reduced. The gradient of a mean depends on the count of the elements.
  if (draft.has("reduction")) {
    const int64_t reduction = draft.argument("reduction").toInt();
    if (reduction != at::Reduction::None && (reduction == at::Reduction::Mean || !draft.has("grad_output"))) return {};
  }
  draft.result_sizes = sizes;
  size_t itemsize = 0;
  for (const auto& operand : draft.operands) itemsize = std::max(itemsize, operand.geometry.itemsize());
  if (const auto type = requested_type(draft)) itemsize = c10::elementSize(*type);
  draft.result_bytes = in_place ? 0 : c10::multiply_integers(*sizes) * itemsize;
  draft.reads_each_element = Split::kOnce;
  draft.workspace_factor = first.is_cpu() && !has_one_type(draft) && !draft.is("moves_elements");
  draft.needs_proof = !draft.is("moves_elements") && !tails_of(draft.op);
  const bool has_tails = draft.has_tails = first.is_cpu() && !(draft.is("moves_elements") && has_one_type(draft));
  draft.rounds_once = is_rounded_once(draft);

  auto lies_as_the_first = [&](const Operand& operand) { return lie_alike(operand.tensor, first); };
  const bool changes_order = draft.has("memory_format") && !draft.argument("memory_format").isNone() &&
                             draft.argument("memory_format").toMemoryFormat() != c10::MemoryFormat::Preserve;
  if (first.is_non_overlapping_and_dense() && std::ranges::all_of(draft.operands, lies_as_the_first) &&
      !changes_order) {
    add_flat_axis(draft, has_tails ? Tails::kAtEachThreadsEnd : Tails::kNowhere);
    return {std::move(draft)};
  }
  for (int64_t dim = 0, dims = sizes->size(); dim < dims; ++dim) {
    auto& axis = draft.add_common_axis((*sizes)[dim], dim - dims, dim);
    if (has_tails && axis.multiple == 1 && axis.length >= 4 * at::get_num_threads())
      axis.multiple = at::get_num_threads();
  }
  if (has_tails) draft.allows = &loops_as_the_whole;
  // A GPU has other code for packed tiles than for a whole with gaps, and its compiler may fuse other operations there.
  draft.needs_proof |= !first.is_cpu() && !draft.is("moves_elements") && tails_of(draft.op) != Tails::kNowhere;
  return {std::move(draft)};
}

Drafts concatenation(Draft draft) {
  // An empty tensor of one dimension goes with any others.
  auto counts = [](const Operand& operand) { return operand.geometry.sizes != c10::DimVector{0}; };
  const auto model = std::ranges::find_if(draft.operands, counts);
  if (model == draft.operands.end() || !has_one_type(draft) ||
      draft.operands.size() != draft.arguments[0].toListRef().size())
    return {};
  auto sizes = model->geometry.sizes;
  const int64_t dims = sizes.size(), given = draft.argument("dim").toInt(), along = given < 0 ? given + dims : given;
  if (along < 0 || along >= dims) return {};
  std::vector<std::pair<size_t, Interval>> places;
  for (int64_t first = 0; const auto& operand : draft.operands) {
    if (!counts(operand)) continue;
    if (operand.tensor.dim() != dims) return {};
    sizes[along] = operand.tensor.size(along);
    if (sizes != operand.geometry.sizes) return {};
    places.push_back({size_t(&operand - &draft.operands[0]), {first, sizes[along]}});
    first += sizes[along];
  }
  sizes[along] = places.back().second.end();
  for (int64_t dim = 0; dim < dims; ++dim) {
    auto& axis = draft.add_axis(sizes[dim], 1, {}, {{0, dim}});
    for (const auto& [operand, place] : places)
      if (dim != along) draft.cut(axis, operand, dim);
  }
  draft.axes[along].reach = [places, along](Interval interval, std::vector<Box>& boxes) {
    for (const auto& [operand, place] : places) boxes[operand][along] = share_of(place, interval);
  };
  set_sizes(draft, std::move(sizes));
  draft.needs_proof = false, draft.reads_each_element = Split::kOnce;
  return {std::move(draft)};
}

Drafts padding(Draft draft) {
  const auto pads = draft.argument("pad").toDimVector();
  auto sizes = draft.operands[0].geometry.sizes;
  const int64_t dims = sizes.size();
  if (pads.size() % 2 || std::ssize(pads) > 2 * dims || std::ranges::any_of(pads, [](int64_t pad) { return pad < 0; }))
    return {};
  for (int64_t dim = 0; dim < dims; ++dim) {
    const size_t place = 2 * (dims - 1 - dim);
    const int64_t added = place < pads.size() ? pads[place] + pads[place + 1] : 0;
    if (added == 0) draft.add_common_axis(sizes[dim], dim, dim);
    sizes[dim] += added;
  }
  set_sizes(draft, std::move(sizes));
  draft.needs_proof = false, draft.reads_each_element = Split::kOnce;
  return {std::move(draft)};
}

// Of `slice` and `select`: the gradient among zeros.
Drafts slice_gradient(Draft draft) {
  const auto sizes = draft.argument("input_sizes").toDimVector();
  const int64_t dims = sizes.size(), given = draft.argument("dim").toInt(), along = given < 0 ? given + dims : given;
  const bool selects = draft.has("index");
  if (along < 0 || along >= dims || draft.dims_of("grad_output") != dims - selects) return {};
  for (int64_t dim = 0; dim < dims; ++dim) {
    if (dim == along) {
      if (!selects && draft.argument("step").toInt() == 1) add_sliced_axis(draft, dim, sizes[dim]);
      continue;
    }
    draft.add_axis(sizes[dim], 1, {{"grad_output", dim - (selects && dim > along)}}, {{0, dim}}).rewrite =
        [dim, place = draft.index_of("input_sizes")](Interval interval, ops::Arguments& call) {
          call[place].toList().set(dim, interval.count);
        };
  }
  draft.result = Geometry::contiguous(sizes, draft.operands[0].geometry.dtype);
  draft.result_bytes = c10::multiply_integers(sizes) * draft.itemsize();
  draft.needs_proof = false, draft.reads_each_element = Split::kOnce;
  return {std::move(draft)};
}

// `gather` and its gradient, along each other dimension.
Drafts gathering(Draft draft) {
  const int64_t dims = draft.dims_of("self"), given = draft.argument("dim").toInt(),
                along = given < 0 ? given + dims : given;
  const bool is_backward = draft.has("grad");
  if (along < 0 || along >= dims || draft.dims_of("index") != dims || draft.argument("sparse_grad").toBool()) return {};
  // With several picks in a row, an accelerator adds their gradients in any order.
  if (is_backward && !draft.device().is_cpu() && draft.size("index", along) != 1) return {};
  for (int64_t dim = 0; dim < dims; ++dim) {
    if (dim == along) continue;
    draft.is_regular &= draft.size("index", dim) == draft.size("self", dim);
    draft.add_common_axis(draft.size("self", dim), dim, dim);
  }
  if (is_backward) draft.ignore_values_of("self");
  draft.result = Geometry::contiguous(draft.argument(is_backward ? "self" : "index").toTensor().sizes(),
                                      draft.operands[0].geometry.dtype);
  draft.result_bytes = draft.result->footprint().end;
  draft.needs_proof = false, draft.reads_each_element = Split::kOnce;
  return {std::move(draft)};
}

Drafts embedding(Draft draft) {
  const int64_t dims = draft.dims_of("indices"), width = draft.size("weight", 1);
  if (draft.dims_of("weight") != 2 || dims == 0) return {};
  draft.add_axis(width, usual_multiple(width), {{"weight", 1}}, {{0, dims}});
  for (int64_t dim = 0; dim < dims; ++dim)
    draft.add_axis(draft.size("indices", dim), 1, {{"indices", dim}}, {{0, dim}});
  draft.result_bytes = draft.operands[1].geometry.numel() * width * draft.itemsize();
  draft.needs_proof = false;
  return {std::move(draft)};
}

// A tile of the table's rows gets one more row, which stands for all the others and is skipped as padding.
Drafts embedding_gradient(Draft draft) {
  const int64_t rows = draft.argument("num_weights").toInt(), width = draft.size("grad_output", -1);
  if (draft.dims_of("grad_output") != draft.dims_of("indices") + 1 || draft.dims_of("indices") == 0) return {};
  draft.add_axis(width, usual_multiple(width), {{"grad_output", -1}}, {{0, 1}});
  draft.add_axis(rows, 1, {}, {{0, 0}}).rewrite =
      [of_indices = draft.index_of("indices"), of_rows = draft.index_of("num_weights"),
       of_padding = draft.index_of("padding_idx")](Interval interval, ops::Arguments& call) {
        const auto& indices = call[of_indices].toTensor();
        const auto counts = indices.ge(interval.first)
                                .logical_and_(indices.lt(interval.end()))
                                .logical_and_(indices.ne(call[of_padding].toInt()));
        call[of_indices] = at::where(counts, indices.sub(interval.first), interval.count);
        call[of_rows] = interval.count + 1, call[of_padding] = interval.count;
      };
  draft.result_bytes = rows * width * draft.itemsize();
  // A CPU adds the gradients to each row one by one, in the order of the indices.
  draft.needs_proof = !draft.device().is_cpu();
  draft.index_bound = std::min(rows, std::max<int64_t>(draft.operands[1].geometry.numel() / 16, 2));
  return {std::move(draft)};
}

}  // namespace memkit::split
