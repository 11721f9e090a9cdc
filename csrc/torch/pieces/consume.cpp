// The operators that take a matrix through the tile loop: reductions, losses, and the gradients of a head.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "torch/pieces/matrix.h"
#include "torch/pieces/product.h"
#include "torch/pieces/tile_loop.h"

namespace memkit::pieces {
namespace {

using split::Split;
using split::Tiling;

// A larger result is better made in the matrix's own place.
constexpr int64_t kOperandOverResult = 4;

// With the logits whole there is room for their gradient in their place, and nothing has to be split.
bool can_be_whole(const Matrix& matrix) { return !matrix.sources.empty() && matrix.sources[0]->whole.defined(); }

// A sum over all rows would have other bits if it were added up from tiles. So the tiles leave the device, and come
// back as blocks of columns, in order.
class ColumnsPort final : public Port {
 public:
  explicit ColumnsPort(Matrix& matrix) : matrix_(matrix), blocks_(matrix.column_blocks()) {}

  at::Tensor take(const Part& part) override {
    if (!matrix_.by_columns) matrix_.by_columns = store_by_columns();
    const auto loading = ahead_ ? std::move(ahead_) : start_loading();
    if (!matrix_.device.is_cpu() && started_ < blocks_.count()) ahead_ = start_loading();
    return part.packed.over(loading->finish().storage());
  }

 private:
  std::unique_ptr<Loading> start_loading() {
    const size_t index = started_++;
    const auto block =
        at::empty({matrix_.rows, blocks_.size(index)}, at::TensorOptions(matrix_.dtype).device(matrix_.device));
    return std::make_unique<Loading>(*matrix_.by_columns, blocks_.first(index) * matrix_.rows * block.itemsize(),
                                     block);
  }

  tiers::Stored store_by_columns() const {
    ops::BareKernels bare;
    const auto afterwards = c10::make_scope_exit([&] { matrix_.rest(); });
    auto home = matrix_.new_home();
    const auto tiles = matrix_.tiles();
    Storing storing(home, matrix_.device, /*lag=*/tiles.largest() * matrix_.row_bytes());
    const auto whole = Geometry::contiguous({matrix_.rows, matrix_.columns}, matrix_.dtype);
    for (size_t index = 0; index < tiles.count(); ++index) {
      const auto rows = Part(whole, {{tiles.first(index), tiles.size(index)}, {0, matrix_.columns}}).place;
      const auto tile = matrix_.read(rows.footprint()).over(rows);
      for (size_t block = 0; block < blocks_.count(); ++block) {
        const int64_t offset = blocks_.first(block) * matrix_.rows + tiles.first(index) * blocks_.size(block);
        storing.add(offset * whole.itemsize(), tile.narrow(1, blocks_.first(block), blocks_.size(block)).contiguous());
      }
    }
    return home;
  }

  Matrix& matrix_;
  const Blocks blocks_;
  size_t started_ = 0;
  std::unique_ptr<Loading> ahead_;
};

torch::jit::Stack run_on_matrices(const Tiling& tiling, Along along) {
  auto ports = ports_of_tensors(tiling.split);
  for (size_t i = 0; i < ports.size(); ++i) {
    const auto matrix = matrix_of(tiling.split.operands[i].tensor);
    if (matrix && along == Along::kRows) ports[i] = std::make_unique<MatrixPort>(*matrix);
    if (matrix && along == Along::kColumns) ports[i] = std::make_unique<ColumnsPort>(*matrix);
  }
  return run_split(tiling, ports);
}

bool is_all_of(const Matrix& matrix, const Geometry& geometry) {
  return geometry.is_contiguous() && geometry.dtype == matrix.dtype && geometry.sizes.back() == matrix.columns &&
         geometry.footprint().size() == matrix.nbytes();
}

// The gradient of the hidden states by rows, and that of the head by columns.
Results multiply(const Product& product) {
  if (bool(matrix_of(product.a)) == bool(matrix_of(product.b)) || matrix_of(product.bias)) return {};
  const bool is_left = bool(matrix_of(product.a));
  const auto& given = is_left ? product.a : product.b;
  const auto& matrix = *matrix_of(given);
  const bool is_transposed = is_left && given.dim() == 2 && given.stride(0) == 1;
  auto upright = Geometry::of(given);
  if (is_transposed) std::ranges::reverse(upright.sizes), std::ranges::reverse(upright.strides);
  if (!is_all_of(matrix, upright) || (!is_left && given.dim() == 3) || can_be_whole(matrix)) return {};
  const bool by_rows = is_left && !is_transposed;
  const auto tiling =
      by_rows ? product.in_row_blocks(Rows::blocks_of(matrix.rows), matrix.folder)
              : product.in_blocks(is_left ? Along::kRows : Along::kColumns, matrix.column_blocks(), matrix.folder);
  return tiling ? Results(run_on_matrices(*tiling, by_rows ? Along::kRows : Along::kColumns)) : std::nullopt;
}

// Whether the axes are just these dimensions of the first operand, in order.
bool cuts_only(const Split& split, Interval dims) {
  auto cuts_its_dim = [&](const split::Axis& axis) {
    return axis.results[0].scale == 1 &&
           (axis.length == 1 || (!axis.operands.empty() && axis.operands[0].tensor == 0 &&
                                 axis.operands[0].dim == dims.first + (&axis - &split.axes[0])));
  };
  return std::ssize(split.axes) == dims.count && std::ranges::all_of(split.axes, cuts_its_dim);
}

// An operator that makes a few numbers of each row, or of each column.
Results reduce(Split split) {
  const at::Tensor input = split.operands[0].tensor;
  if (!lies_in_rows(input) || split.result_bytes * kOperandOverResult > int64_t(input.nbytes())) return {};
  for (const auto& operand : split.operands)
    if (operand.writes || (&operand != &split.operands[0] && matrix_of(operand.tensor))) return {};
  const auto& matrix = *matrix_of(input);
  const int64_t last = input.dim() - 1;
  const bool by_rows = cuts_only(split, {0, last}) && !split.merges_dims;
  if (!by_rows && (!cuts_only(split, {last, 1}) || !is_all_of(matrix, Geometry::of(input)) || can_be_whole(matrix)))
    return {};
  auto tiling_of = [&](Split each) {
    return by_rows ? Tiling::in_order(std::move(each), Rows::tiles_of(input.numel() / input.size(-1)).size(0))
                   : Tiling::along(std::move(each), 0, matrix.column_blocks());
  };
  const auto tiling = tiling_of(std::move(split));
  // Its own terms cannot cancel, so what is tried is the sum inside it.
  const bool sums_exponentials = by_rows && tiling.split.op.operator_name().name == "aten::logsumexp";
  const auto claim = sums_exponentials ? tiling_of(split_of_sum(input, {last})) : tiling;
  if (claim.split.hides_order() || !splits_exactly(claim, matrix.folder)) return {};
  return run_on_matrices(tiling, by_rows ? Along::kRows : Along::kColumns);
}

// A pointwise operator that writes a real tensor, as when two gradients are added up.
Results update(Split split) {
  const at::Tensor target = split.operands[0].tensor;
  if (!split.is_flat() || split.needs_proof || !target.is_contiguous() || !split.foresee_result()) return {};
  const int64_t rows = Rows::tiles_of(target.numel() / target.size(-1)).size(0);
  run_on_matrices(Tiling::in_order(std::move(split), rows * target.size(-1)), Along::kRows);
  return {{target}};
}

// Torch's own kernel sums the picked column. With class weights each row is made a class of its own.
Results picked_loss(c10::ArrayRef<c10::IValue> arguments) {
  const auto &input = arguments[0].toTensor(), &target = arguments[1].toTensor();
  const auto weight = arguments[2].isTensor() ? arguments[2].toTensor() : at::Tensor();
  if (input.dim() != 2 || target.dim() != 1 || target.size(0) != input.size(0) || target.scalar_type() != c10::kLong ||
      target.device() != input.device() || !lies_in_rows(input))
    return {};
  const int64_t rows = input.size(0), classes = input.size(1);
  if (weight.defined() && (weight.numel() != classes || rows > classes / 4)) return {};
  const auto ignored = target.eq(arguments[4].toInt());
  const auto column = target.masked_fill(ignored, 0);
  if (input.is_cpu() && (column.min().item<int64_t>() < 0 || column.max().item<int64_t>() >= classes)) {
    const auto wrong = column.masked_select(column.lt(0).logical_or(column.ge(classes)))[0].item<int64_t>();
    TORCH_CHECK_INDEX(false, "Target ", wrong, " is out of bounds.");
  }
  const auto gather = c10::Dispatcher::singleton().findSchemaOrThrow("aten::gather", "");
  const auto gathered = consume(gather, {input, 1, column.unsqueeze(1), false});
  if (!gathered) return {};
  auto picked = (*gathered)[0].toTensor();
  const auto places = weight.defined() ? at::arange(rows, target.options()) : at::zeros({rows}, target.options());
  const auto weights = weight.defined() ? weight.flatten().index_select(0, column) : at::Tensor();
  if (weight.defined()) picked = picked.expand({rows, rows}).contiguous();
  auto [loss, total] = at::nll_loss_forward(picked, places.masked_fill(ignored, -1), weights, arguments[3].toInt(), -1);
  return {{loss, total}};
}

}  // namespace

Split split_of_sum(const at::Tensor& tensor, c10::IntArrayRef dims) {
  const auto sum = c10::Dispatcher::singleton().findSchemaOrThrow("aten::sum", "dim_IntList");
  return Split::of(sum, {tensor, dims, /*keepdim=*/true, c10::IValue()}).at(0);
}

Results consume(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (const auto product = Product::of(op, arguments)) return multiply(*product);
  if (op.operator_name().name == "aten::nll_loss_forward" && op.operator_name().overload_name.empty())
    return picked_loss(arguments);
  auto splits = Split::of(op, arguments);
  bool has_scalar_in_pieces = false;
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position) {
    has_scalar_in_pieces |= tensor.dim() == 0 && matrix_of(tensor);
  });
  if (splits.size() != 1 || has_scalar_in_pieces) return {};
  const auto& first = splits[0].operands[0];
  return first.writes && !matrix_of(first.tensor) ? update(std::move(splits[0])) : reduce(std::move(splits[0]));
}

}  // namespace memkit::pieces
