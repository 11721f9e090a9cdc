// Choosing an operator's rule, and the rules of those that keep rows apart.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/locks.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/ops/facts.h"
#include "torch/pieces/rule.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pieces/trial_numbers.h"

namespace memkit::pieces {

Results Rule::apply() {
  const auto& name = op_.operator_name();
  auto has = [&](const char* fact) { return ops::listed(fact, name) != ops::Listed::kNo; };
  if (std::ranges::any_of(op_.schema().arguments(), &c10::Argument::is_out)) return {};
  if (name.name == "aten::mm") return product();
  if (name.name == "aten::stack" || name.name == "aten::cat") return stacked();
  for (size_t i = 0; i < arguments_.size() && !like_.defined(); ++i)
    if (arguments_[i].isTensor() && matrix_of(tensor(i))) like_ = tensor(i);
  if (!like_.defined() || !(view_ = View::of(like_))) return {};
  if (has("follows_logits")) return pointwise();
  if (has("keeps_rows")) return is_over_last_dim() ? pointwise() : Results();
  if (name.name == "aten::nll_loss_forward") return picked_loss();
  if (name.name == "aten::nll_loss_backward") return picked_gradient();
  if (name.name == "aten::gather_backward") return gathered_gradient();
  if (name.name == "aten::slice_backward") return padded();
  if (has("picks_from_rows") || has("sums_rows")) {
    if (!is_over_last_dim()) return name.name == "aten::sum" ? column_sums() : Results();
    const auto tiles = Matrix::tiles_of(view_->rows.size());
    if (has("picks_from_rows") || sum_splits_exactly(like_, Along::kRows, tiles, view_->matrix->folder))
      return reduced();
  }
  return {};
}

bool Rule::is_over_last_dim() const {
  const auto& dim = argument("dim");
  if (dim.isNone() || (dim.isList() && dim.toListRef().size() != 1)) return false;
  const int64_t number = (dim.isList() ? dim.toListRef()[0] : dim).toInt();
  return number == -1 || number == like_.dim() - 1;
}

std::shared_ptr<RowByRow> Rule::start() const {
  auto matrix = std::make_shared<RowByRow>(op_, arguments_, *view_);
  if (const auto dim = index_of("dim"))
    matrix->call.arguments[*dim] = arguments_[*dim].isList() ? c10::IValue(std::vector<int64_t>{1}) : c10::IValue(1);
  auto has = [&](const char* fact) { return ops::listed(fact, op_.operator_name()) != ops::Listed::kNo; };
  if (!like_.is_cpu() && !Pretending::active && (has("keeps_rows") || has("sums_rows")))
    matrix->keep_alignment(arguments_);
  return matrix;
}

// One row is computed now, for its errors and its type. A dispatch mode is shown a tile.
Results Rule::finish(std::shared_ptr<RowByRow> matrix) const {
  const auto shown = span(0, ops::is_under_dispatch_mode() ? matrix->tiles().size(0) : 1);
  const auto row = as_piece(op_.schema().name(), [&] { return matrix->run(shown)[0].contiguous(); });
  if (row.device() != matrix->device || row.size(1) != like_.size(-1)) return {};
  matrix->columns = row.size(1), matrix->dtype = row.scalar_type();
  if (!op_.schema().is_mutable()) return {{tensor_of(std::move(matrix), like_.sizes())}};
  set_matrix(like_, std::move(matrix));
  return {{like_}};
}

Results Rule::pointwise() const {
  const bool in_place = op_.schema().is_mutable(), into_real = in_place && !matrix_of(tensor(0));
  if (in_place && (into_real ? !tensor(0).is_contiguous() : !view_->is_all())) return {};
  if (const auto format = index_of("memory_format"); format && !arguments_[*format].isNone()) {
    const auto wanted = arguments_[*format].toMemoryFormat();
    if (wanted != c10::MemoryFormat::Preserve && wanted != c10::MemoryFormat::Contiguous) return {};
  }
  const auto matrix = start();
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (!arguments_[i].isTensor() || (tensor(i).dim() == 0 && !matrix_of(tensor(i)))) continue;
    const auto& given = tensor(i);
    if (!at::is_expandable_to(given.sizes(), like_.sizes()) || given.device() != like_.device()) return {};
    if (matrix_of(given)) {
      auto view = View::of(given);
      if (!view || given.sizes() != like_.sizes()) return {};
      matrix->add(i, std::move(*view));
      continue;
    }
    const auto full = given.expand(like_.sizes());
    const auto leading = full.strides().slice(0, full.dim() - 1);
    if (full.stride(-1) == 0) {
      matrix->add_rows(i, full.narrow(-1, 0, 1).reshape({-1, 1}).clone().expand({-1, like_.size(-1)}));
    } else if (given.numel() == given.size(-1) || std::ranges::count(leading, 0) == int64_t(leading.size())) {
      matrix->call.arguments[i] = full.as_strided({like_.size(-1)}, {full.stride(-1)}).clone();
    } else if (full.is_contiguous() && (into_real || torch::autograd::get_current_graph_task_id() >= 0)) {
      matrix->add_rows(i, full.view({-1, like_.size(-1)}));  // Nobody changes a gradient that another holds.
    } else {
      return {};
    }
  }
  if (!index_of("dim") && like_.is_cpu() && !Pretending::active && !rounds_alike(*matrix, into_real)) return {};
  if (!into_real) return finish(matrix);
  const auto tiles = matrix->tiles();
  for (size_t index = 0; index < tiles.count(); ++index) matrix->run(span(tiles.first(index), tiles.size(index)));
  return {{tensor(0)}};
}

// Tiles end elsewhere than the whole's threads do, and there a CPU kernel runs scalar code. It runs only that on
// elements with gaps between them.
bool Rule::rounds_alike(const RowByRow& matrix, bool into_real) const {
  if (into_real) return op_.operator_name().name == "aten::add_" && argument("alpha").toScalar().equal(1);
  ops::WithoutDispatchModes unseen;
  // Narrow types hide most differences when they round, so each of their values is tried.
  const int64_t count = like_.itemsize() == 2 ? 1 << 16 : 1;
  for (int64_t first = 0; first < count; first += like_.size(-1)) {
    auto dense = [&](size_t argument, const at::Tensor& tile) {
      return pointwise_numbers(first + argument, tile.numel(), tile.scalar_type()).view(tile.sizes());
    };
    auto with_gaps = [&](size_t argument, const at::Tensor& tile) {
      return at::empty({1, tile.numel(), 2}, tile.options()).select(2, 0).copy_(dense(argument, tile));
    };
    const auto in_vectors = matrix.run({0}, dense)[0], one_by_one = matrix.run({0}, with_gaps)[0];
    if (!in_vectors.allclose(one_by_one, /*rtol=*/0, /*atol=*/0, /*equal_nan=*/true)) return false;
  }
  return true;
}

Results Rule::reduced() const {
  if (!matrix_of(tensor(0))) return {};
  const auto matrix = start();
  matrix->add(0, *view_);
  if (const auto index = index_of("index")) {
    const auto& picks = tensor(*index);
    if (picks.dim() != like_.dim() || with_last(picks.sizes(), {}) != with_last(like_.sizes(), {}) || !picks.numel())
      return {};
    matrix->add_rows(*index, picks.reshape({-1, picks.size(-1)}));
  }
  std::vector<std::vector<at::Tensor>> parts(op_.schema().returns().size());
  const auto tiles = matrix->tiles();
  for (size_t index = 0; index < tiles.count(); ++index) {
    const auto results = matrix->run(span(tiles.first(index), tiles.size(index)));
    for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(results[i]);
  }
  std::vector<at::Tensor> results;
  for (const auto& part : parts) {
    const auto all = at::cat(part);
    const auto sizes = with_last(like_.sizes(), all.dim() > 1 ? std::optional(all.size(1)) : std::nullopt);
    results.push_back(Geometry::contiguous(sizes, all.scalar_type()).over(all.storage()));
  }
  return results;
}

Results Rule::padded() const {
  const auto sizes = argument("input_sizes").toDimVector();
  const int64_t dim = c10::maybe_wrap_dim(argument("dim").toInt(), sizes.size());
  const int64_t start = argument("start").toInt(), end = argument("end").toInt(), step = argument("step").toInt();
  const auto matrix = std::make_shared<Padded>();
  const auto& inner = *view_->matrix;
  matrix->columns = sizes.back(), matrix->rows = c10::multiply_integers(sizes) / sizes.back();
  matrix->dtype = inner.dtype, matrix->device = inner.device, matrix->folder = inner.folder;
  matrix->add_sources_of(view_->matrix);
  ops::BareKernels on_the_host;
  auto kept = at::arange(matrix->rows, c10::kLong).view(with_last(sizes, {}));
  if (dim + 1 < int64_t(sizes.size())) {
    kept = kept.slice(dim, start, end, step);
  } else if (step == 1) {
    matrix->first_column = at::empty({sizes.back()}, c10::kBool).slice(0, start, end).storage_offset();
  } else {
    return {};
  }
  kept = kept.contiguous();
  matrix->places.assign(matrix->rows, -1), matrix->source_rows.assign(matrix->rows, INT64_MAX);
  for (int64_t row = 0; row < kept.numel(); ++row) {
    const int64_t place = kept.const_data_ptr<int64_t>()[row];
    matrix->places[place] = row, matrix->source_rows[place] = inner.source_rows[view_->rows[row]];
  }
  matrix->view = view_;
  return {{tensor_of(matrix, sizes)}};
}

Results Rule::stacked() const {
  if (!argument("dim").isInt() || argument("dim").toInt() != 0) return {};
  const auto parts = arguments_[0].toTensorVector();
  const bool adds_a_dim = op_.operator_name().name == "aten::stack";
  const auto row_sizes = [&](const at::Tensor& part) { return part.sizes().slice(!adds_a_dim); };
  const auto matrix = std::make_shared<Stacked>();
  for (const auto& part : parts) {
    auto view = View::of(part);
    // With four dimensions, the result might have its channels last.
    if (!view || part.dim() + adds_a_dim < 2 || part.dim() + adds_a_dim > 3 || row_sizes(part) != row_sizes(parts[0]) ||
        part.dtype() != parts[0].dtype() || part.device() != parts[0].device())
      return {};
    matrix->add(std::move(*view));
  }
  auto sizes = row_sizes(parts[0]).vec();
  sizes.insert(sizes.begin(), matrix->rows * matrix->columns / c10::multiply_integers(sizes));
  return {{tensor_of(matrix, sizes)}};
}

bool run_in_pieces(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  std::lock_guard lock(locks::residency);
  ops::InsideKernel inside;
  const auto results = Rule(op, ops::arguments_of(op, stack)).apply();
  if (!results) return false;
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.insert(stack.end(), results->begin(), results->end());
  return true;
}

}  // namespace memkit::pieces
