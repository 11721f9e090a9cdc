#include "torch/pieces/derived.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "torch/ops/dispatch_modes.h"

namespace memkit::pieces {
namespace {

// So many elements fill a whole number of a kernel's widest loads, in every type of two bytes or more.
constexpr int64_t kAlignedElements = 8;

at::Tensor dense_at(const at::Tensor& tile, int64_t offset) {
  if (tile.is_contiguous() && tile.storage_offset() % kAlignedElements == offset) return tile;
  return at::empty({offset + tile.numel()}, tile.options())
      .narrow(0, offset, tile.numel())
      .view(tile.sizes())
      .copy_(tile);
}

at::Tensor select_rows(const at::Tensor& tensor, const Rows& rows) {
  std::vector<at::Tensor> runs;
  for_each_run(rows, [&](int64_t first, int64_t length) { runs.push_back(tensor.narrow(0, rows[first], length)); });
  return runs.size() == 1 ? runs[0] : at::cat(runs);
}

}  // namespace

void Matrix::add_sources_of(const MatrixPtr& input) {
  auto its_sources = input->sources;
  if (auto logits = std::dynamic_pointer_cast<Logits>(input)) its_sources.push_back(logits);
  for (const auto& logits : its_sources)
    if (!std::ranges::count(sources, logits)) sources.push_back(logits);
}

RowByRow::RowByRow(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, const View& like)
    : call(op, arguments, like.matrix->device.type()) {
  rows = like.rows.size(), device = like.matrix->device, folder = like.matrix->folder;
  source_rows.assign(rows, INT64_MAX);
  call.settings.grad = call.settings.autocast = false;
  // What is not given a place below is small, and the program may change it.
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position position) {
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    if (!is_number)
      ops::put(call.arguments, position, tensor.dim() == 0 && !matrix_of(tensor) ? tensor.clone() : at::Tensor());
  });
}

void RowByRow::add(size_t argument, View view) {
  add_sources_of(view.matrix);
  for (int64_t row = 0; row < rows; ++row)
    source_rows[row] = std::min(source_rows[row], view.matrix->source_rows[view.rows[row]]);
  views_.emplace_back(argument, std::move(view));
}

void RowByRow::add_shape(size_t argument, const at::Tensor& like) {
  add_rows(argument, at::empty({1, 1}, like.options()).expand({rows, like.size(-1)}));
  shape_only_ = argument;
}

void RowByRow::keep_alignment(c10::ArrayRef<c10::IValue> arguments) {
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position position) {
    // A kernel copies an operand that is not contiguous, to the start of new memory.
    offsets_.emplace_back(position.argument, tensor.is_contiguous() ? tensor.storage_offset() % kAlignedElements : 0);
    is_ragged_ = tensor.size(-1) % kAlignedElements != 0;
  });
}

// Where rows differ in alignment, whole groups of them are computed. Each row then has the same place in its group as
// it has in the whole, also in the kernel's own temporaries.
std::vector<at::Tensor> RowByRow::run(const Rows& wanted, Change change) const {
  if (!is_ragged_) return run_on_rows(wanted, change);
  Rows computed, places;
  for (int64_t row : wanted) {
    const int64_t first = row - row % kAlignedElements, end = std::min(first + kAlignedElements, rows);
    if (computed.empty() || computed.back() != end - 1)
      for (int64_t member = first; member < end; ++member) computed.push_back(member);
    places.push_back(int64_t(computed.size()) - (end - row));
  }
  auto results = run_on_rows(computed, change);
  for (auto& result : results) result = select_rows(result, places);
  return results;
}

std::vector<at::Tensor> RowByRow::run_on_rows(const Rows& wanted, const Change& change) const {
  auto stack = ops::copy_arguments(call.arguments);
  for (const auto& [argument, view] : views_) {
    const auto tile = view.read(wanted);
    stack[argument] = change                                           ? change(argument, tile)
                      : argument == 0 && call.op.schema().is_mutable() ? tile.clone()
                                                                       : tile;
  }
  for (const auto& [argument, tensor] : per_row_)
    stack[argument] = argument == shape_only_ ? tensor.narrow(0, 0, wanted.size()) : select_rows(tensor, wanted);
  for (const auto& [argument, offset] : offsets_) stack[argument] = dense_at(stack[argument].toTensor(), offset);
  call.run(stack);
  std::vector<at::Tensor> results;
  ops::for_each_tensor(stack, [&](const at::Tensor& tensor, ops::Position) { results.push_back(tensor); });
  return results;
}

// Unseen, since when and how often that happens is no business of a mode's.
at::Tensor RowByRow::read(const Rows& wanted) const {
  ops::WithoutDispatchModes unseen;
  return run(wanted)[0].contiguous();
}

at::Tensor Padded::read(const Rows& wanted) const {
  Rows inner;
  for (int64_t row : wanted)
    if (places[row] >= 0) inner.push_back(places[row]);
  if (inner.size() == wanted.size() && view->columns == columns) return view->read(inner).contiguous();
  const auto tile = at::zeros({int64_t(wanted.size()), columns}, at::TensorOptions(dtype).device(device));
  const auto found = inner.empty() ? at::Tensor() : view->read(inner);
  for (size_t row = 0, next = 0; row < wanted.size(); ++row)
    if (places[wanted[row]] >= 0) tile[row].narrow(0, first_column, view->columns).copy_(found[next++]);
  return tile;
}

void Stacked::add(View view) {
  const auto& inner = *view.matrix;
  columns = view.columns, dtype = inner.dtype, device = inner.device, folder = inner.folder;
  add_sources_of(view.matrix);
  for (int64_t row : view.rows) source_rows.push_back(inner.source_rows[row]);
  ends_.push_back(rows += view.rows.size());
  views_.push_back(std::move(view));
}

at::Tensor Stacked::read(const Rows& wanted) const {
  std::vector<at::Tensor> parts;
  for (auto row = wanted.begin(); row != wanted.end();) {
    const size_t index = std::ranges::upper_bound(ends_, *row) - ends_.begin();
    const int64_t first = ends_[index] - views_[index].rows.size();
    Rows own;
    for (; row != wanted.end() && first <= *row && *row < ends_[index]; ++row) own.push_back(*row - first);
    parts.push_back(views_[index].read(own));
  }
  return parts.size() == 1 ? parts[0].contiguous() : at::cat(parts);
}

}  // namespace memkit::pieces
