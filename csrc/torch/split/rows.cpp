// The rules of operators that sum along some dimensions, and are cut along the others.
#include <ATen/core/Reduction.h>

#include "torch/split/draft.h"

namespace memkit::split {
namespace {

// So many rows fill a whole number of a GPU's widest loads, in every type of two bytes or more.
constexpr int64_t kAlignedRows = kWidestLoadBytes / 2;
constexpr int64_t kStatisticBytes = 4;

// Empty if it names none, or one that is not there.
c10::DimVector dims_named(const c10::IValue& argument, int64_t dims) {
  auto named = argument.isInt()    ? c10::DimVector{argument.toInt()}
               : argument.isList() ? argument.toDimVector()
                                   : c10::DimVector();
  for (auto& dim : named) {
    if (dim < -dims || dim >= dims) return {};
    dim = (dim + dims) % dims;
  }
  return named;
}

void add_row_axes(Draft& draft, int64_t leading_dims, size_t results) {
  for (int64_t dim = 0; dim < leading_dims; ++dim) {
    const int64_t length = draft.size("input", dim);
    auto& axis = draft.add_axis(length, usual_multiple(length),
                                {{"grad_out", dim}, {"input", dim}, {"mean", dim}, {"rstd", dim}}, {});
    for (size_t result = 0; result < results; ++result) axis.results.push_back({result, dim});
  }
  draft.result_bytes = draft.operands[0].tensor.nbytes();
}

int64_t leading_dims_of_norm(const Draft& draft) {
  return draft.dims_of("input") - draft.argument("normalized_shape").toListRef().size();
}

}  // namespace

// Over its last dimension, it sums each row by itself, in an order that the row's length and address decide.
Drafts softmax(Draft draft) {
  const auto first = draft.operands[0].tensor;
  const auto along = dims_named(draft.argument("dim"), first.dim());
  auto has_its_sizes = [&](const Operand& operand) { return operand.tensor.sizes() == first.sizes(); };
  if (along.empty() || !std::ranges::all_of(draft.operands, has_its_sizes)) return {};
  const int64_t columns = first.size(-1), rows = first.numel() / columns;
  const bool is_last = along[0] == first.dim() - 1;
  const bool widens = draft.has("half_to_float") && draft.argument("half_to_float").toBool();
  draft.result_bytes = first.nbytes() * (1 + widens);
  if (is_last && std::ranges::all_of(draft.operands, [](const Operand& each) { return each.tensor.is_contiguous(); })) {
    for (auto& operand : draft.operands)
      operand.geometry.sizes = {rows, columns}, operand.geometry.strides = {columns, 1};
    draft.add_common_axis(rows, 0, 0).multiple = first.is_cpu() || columns % kAlignedRows == 0 ? 1 : kAlignedRows;
    draft.needs_proof = false, draft.merges_dims = true, draft.result_sizes = c10::DimVector(first.sizes());
    return {std::move(draft)};
  }
  draft.needs_proof = !is_last || !first.is_cpu();
  // Its terms cannot cancel, and a narrow type would hide their order from a proof.
  if (draft.needs_proof && first.itemsize() < 4) return {};
  for (int64_t dim = 0; dim < first.dim(); ++dim)
    if (dim != along[0]) draft.add_common_axis(first.size(dim), dim, dim);
  draft.workspace_factor = 1;
  return {std::move(draft)};
}

Drafts reduction(Draft draft) {
  const auto sizes = draft.operands[0].geometry.sizes;
  const auto reduced = dims_named(draft.argument("dim"), sizes.size());
  if (reduced.empty()) return {};
  const bool scans = !draft.has("keepdim"), keeps_dims = scans || draft.argument("keepdim").toBool();
  int64_t elements = 1;
  for (int64_t dim = 0, result_dim = 0; dim < std::ssize(sizes); ++dim) {
    const bool is_kept = !std::ranges::count(reduced, dim);
    if (is_kept) draft.add_common_axis(sizes[dim], dim, result_dim);
    elements *= is_kept || scans ? sizes[dim] : 1;
    result_dim += is_kept || keeps_dims;
  }
  draft.result_bytes = elements * std::max(draft.itemsize(), kStatisticBytes) * draft.op.schema().returns().size();
  if (draft.is("adds_plainly"))
    draft.pair({}, {"self", std::ranges::max(reduced, {}, [&](int64_t dim) { return sizes[dim]; })});
  draft.workspace_factor = draft.op.operator_name().name == "aten::logsumexp";
  // It takes the first of equal elements in any row of a tile as it does in the whole.
  if (draft.is("picks_an_element") && reduced == c10::DimVector{std::ssize(sizes) - 1} &&
      draft.operands[0].geometry.strides.back() == 1)
    draft.needs_proof = false;
  return {std::move(draft)};
}

// Layer norm and RMS norm.
Drafts row_norm(Draft draft) {
  add_row_axes(draft, leading_dims_of_norm(draft), draft.op.schema().returns().size());
  if (draft.has("bias")) draft.pair({}, {"input", -1});
  return {std::move(draft)};
}

// That of the input by rows, and those of the weight and the bias by columns.
Drafts row_norm_gradients(Draft draft) {
  const int64_t leading = leading_dims_of_norm(draft);
  if (leading < 1 || (draft.dims_of("rstd") != draft.dims_of("input"))) return {};
  Drafts drafts;
  if (draft.wants(0)) {
    auto& of_input = drafts.emplace_back(draft);
    add_row_axes(of_input, leading, 1);
    of_input.only_results = {0};
  }
  for (size_t result = 1; result < draft.op.schema().returns().size(); ++result)
    if (draft.wants(result)) draft.only_results.push_back(result);
  if (draft.only_results.empty()) return drafts;
  const int64_t length = draft.size("input", leading);
  auto& axis = draft.add_axis(length, 64, {{"grad_out", leading}, {"input", leading}, {"weight", 0}, {"bias", 0}}, {});
  for (size_t result : draft.only_results) axis.results.push_back({result, 0});
  axis.rewrite = [place = draft.index_of("normalized_shape")](Interval interval, ops::Arguments& call) {
    call[place].toList().set(0, interval.count);
  };
  const int64_t rows = leading - 1;
  draft.pair({{"input", rows}, {"mean", rows}, {"rstd", rows}}, {"grad_out", rows});
  drafts.push_back(std::move(draft));
  return drafts;
}

Drafts group_norm(Draft draft) {
  const int64_t groups = draft.argument("group").toInt(), channels = draft.size("input", 1);
  if (groups < 1 || channels % groups || channels != draft.argument("C").toInt()) return {};
  const int64_t each = channels / groups;
  const bool is_backward = draft.has("output_mask");
  // The gradients of the weight and the bias are sums over the batch.
  if (!is_backward || (!draft.wants(1) && !draft.wants(2)))
    draft
        .add_axis(draft.size("input", 0), 1, {{"grad_out", 0}, {"input", 0}, {"mean", 0}, {"rstd", 0}},
                  {{0, 0}, {1, 0}, {2, 0}})
        .rewrite = [place = draft.index_of("N")](Interval interval, ops::Arguments& call) {
      call[place] = interval.count;
    };
  draft
      .add_axis(
          groups, 1,
          {{"grad_out", 1, each}, {"input", 1, each}, {"mean", 1}, {"rstd", 1}, {"weight", 0, each}, {"bias", 0, each}},
          is_backward ? std::vector<Cut>{{0, 1, each}, {1, 0, each}, {2, 0, each}}
                      : std::vector<Cut>{{0, 1, each}, {1, 1}, {2, 1}})
      .rewrite = [each, of_channels = draft.index_of("C"), of_groups = draft.index_of("group")](Interval interval,
                                                                                                ops::Arguments& call) {
    call[of_channels] = interval.count * each, call[of_groups] = interval.count;
  };
  is_backward ? draft.pair({{"input", -1}}, {"grad_out", -1}) : draft.pair({}, {"input", -1});
  draft.result_bytes = draft.operands[0].tensor.nbytes();
  draft.keep_threads_busy();
  return {std::move(draft)};
}

Drafts batch_norm(Draft draft) {
  auto& axis = draft.add_axis(draft.size("input", 1), 1, {}, {{0, 1}, {1, 0}, {2, 0}});
  for (size_t operand = 0; operand < draft.operands.size(); ++operand)
    draft.cut(axis, operand, draft.operands[operand].tensor.dim() > 1);
  if (const auto variance = draft.operand_named("running_var")) draft.operands[*variance].is_positive = true;
  const int64_t summed = draft.dims_of("input") > 2 ? -1 : 0;
  draft.has("grad_out") ? draft.pair({{"input", summed}}, {"grad_out", summed}) : draft.pair({}, {"input", summed});
  draft.result_bytes = draft.operands[0].tensor.nbytes();
  draft.keep_threads_busy();
  return {std::move(draft)};
}

// Each row is zeros, but for one quotient.
Drafts picked_loss_gradient(Draft draft) {
  const int64_t rows = draft.size("self", 0), dims = draft.dims_of("self");
  const bool is_reduced = draft.argument("reduction").toInt() != at::Reduction::None;
  if (dims < 2 || draft.dims_of("target") != dims - 1 || draft.size("target", 0) != rows ||
      draft.size("grad_output", 0) != (is_reduced ? 0 : rows))
    return {};
  draft.add_axis(rows, 1, {{"grad_output", 0}, {"self", 0}, {"target", 0}}, {{0, 0}});
  draft.ignore_values_of("self");
  const auto& logits = draft.argument("self").toTensor();
  draft.result_bytes = logits.nbytes();
  draft.is_regular &= dims == 2 || logits.is_contiguous();
  draft.result = Geometry::contiguous(logits.sizes(), logits.scalar_type());
  draft.needs_proof = false, draft.reads_each_element = Split::kOnce;
  return {std::move(draft)};
}

}  // namespace memkit::split
