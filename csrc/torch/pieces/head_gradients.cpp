// The gradients of a head's input, weight and bias, from a gradient of the logits that is in pieces.
#include <ATen/ops/empty.h>

#include "torch/pieces/rule.h"
#include "torch/pieces/tile_loop.h"

namespace memkit::pieces {
namespace {

// With the logits whole there is room for their gradient in their place, and nothing has to be split.
bool can_be_whole(const Matrix& matrix) {
  const auto* logits = matrix.sources.empty() ? dynamic_cast<const Logits*>(&matrix) : matrix.sources[0].get();
  return logits && logits->whole.defined();
}

// A sum over all rows would have other bits if it were added up from tiles. So the tiles leave the device, and come
// back as blocks of columns.
at::Tensor read_columns(Matrix& matrix, const Blocks& blocks, size_t wanted) {
  const size_t itemsize = c10::elementSize(matrix.dtype);
  if (!matrix.by_columns) {
    auto home = new_home(matrix);
    const auto tiles = matrix.tiles();
    Storing storing(home, matrix.device, /*lag=*/tiles.largest() * matrix.columns * itemsize);
    for (size_t index = 0; index < tiles.count(); ++index) {
      const auto tile = matrix.read(span(tiles.first(index), tiles.size(index)));
      for (size_t block = 0; block < blocks.count(); ++block) {
        const int64_t offset = blocks.first(block) * matrix.rows + tiles.first(index) * blocks.size(block);
        storing.add(offset * itemsize, tile.narrow(1, blocks.first(block), blocks.size(block)).contiguous());
      }
    }
    matrix.by_columns = home;
  }
  const auto block =
      at::empty({matrix.rows, blocks.size(wanted)}, at::TensorOptions(matrix.dtype).device(matrix.device));
  return Loading(*matrix.by_columns, blocks.first(wanted) * matrix.rows * itemsize, block).finish();
}

Blocks column_blocks(const Matrix& matrix) { return Matrix::blocks_of(matrix.columns); }

// Blocks of a matrix's rows, or of its columns, for a product that takes it upright or transposed.
class MatrixPort final : public Port {
 public:
  MatrixPort(Matrix& matrix, bool by_rows) : matrix_(matrix), by_rows_(by_rows) {}

  at::Tensor take(const Part& part) override {
    if (!by_rows_) return part.packed.over(read_columns(matrix_, column_blocks(matrix_), taken_++).storage());
    const auto [first, count] = part.box[0];
    const auto block = empty_tile(part, matrix_.device);
    const Blocks tiles(count, matrix_.tiles().size(0), 8);
    for (size_t tile = 0; tile < tiles.count(); ++tile)
      block.narrow(0, tiles.first(tile), tiles.size(tile))
          .copy_(matrix_.read(span(first + tiles.first(tile), tiles.size(tile))));
    return block;
  }

 private:
  Matrix& matrix_;
  const bool by_rows_;
  size_t taken_ = 0;
};

}  // namespace

Results Rule::column_sums() const {
  auto& matrix = *view_->matrix;
  const auto& dims = argument("dim");
  if (dims.isNone() || dims.toIntVector() != span(0, like_.dim() - 1) || !argument("dtype").isNone() ||
      !view_->is_all() || can_be_whole(matrix))
    return {};
  const auto blocks = column_blocks(matrix);
  if (!sum_splits_exactly(like_, Along::kColumns, blocks, matrix.folder)) return {};
  std::vector<int64_t> sizes(argument("keepdim").toBool() ? like_.dim() : 1, 1);
  sizes.back() = matrix.columns;
  const auto sums = at::empty(sizes, like_.options());
  for (size_t index = 0; index < blocks.count(); ++index)
    sums.view(-1).narrow(0, blocks.first(index), blocks.size(index)).copy_(read_columns(matrix, blocks, index).sum(0));
  return {{sums}};
}

// The gradient of the hidden states by rows, and that of the head by columns.
Results Rule::product() const {
  const auto product = Product::of(op_, arguments_);
  if (!product || (matrix_of(product->a) && matrix_of(product->b))) return {};
  const bool is_left = bool(matrix_of(product->a));
  const auto& given = is_left ? product->a : product->b;
  auto& matrix = *matrix_of(given);
  const bool is_transposed = given.stride(0) == 1;
  const Geometry upright{{given.size(is_transposed), given.size(!is_transposed)},
                         {given.stride(is_transposed), given.stride(!is_transposed)},
                         given.storage_offset(),
                         given.scalar_type()};
  if (upright != Geometry::contiguous({matrix.rows, matrix.columns}, matrix.dtype) || (!is_left && is_transposed) ||
      can_be_whole(matrix))
    return {};
  const bool by_rows = is_left && !is_transposed;
  const auto blocks = by_rows ? Matrix::blocks_of(matrix.rows) : column_blocks(matrix);
  const auto tiling = product->in_blocks(is_left ? Along::kRows : Along::kColumns, blocks, matrix.folder);
  if (!tiling) return {};
  auto ports = ports_of_tensors(tiling->split);
  ports[ports.size() - 1 - is_left] = std::make_unique<MatrixPort>(matrix, by_rows);
  return {{run_split(*tiling, ports)}};
}

}  // namespace memkit::pieces
