#include "torch/pieces/matrix.h"

#include <c10/util/ScopeExit.h>

#include "torch/lazy/buffers.h"
#include "torch/lazy/evaluate.h"
#include "torch/pool/lease.h"

namespace memkit::pieces {
namespace {

using lazy::Window;

Window copy_of(const Window& window, Range range) {
  const auto copy = new_window(range, window.bytes.device());
  lazy::copy_bytes(window, copy, range);
  return copy;
}

class Held final : public lazy::Keeper {
 public:
  explicit Held(Window window) : window_(std::move(window)) {}

  Window window(Range range) override {
    const auto cell = pool::cell_of(window_.bytes);
    const pool::Lease lease({{cell}});
    return cell ? copy_of(window_, range) : window_;
  }

 private:
  const Window window_;
};

// The value with this range taken from the window.
lazy::ValuePtr with_range(lazy::ValuePtr value, Range range, const Window& window) {
  if (range.empty()) return value;
  const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const auto bytes = Geometry::contiguous({0}, c10::kByte).elements(range.begin, range.end);
  auto next = std::make_shared<lazy::Value>(value->nbytes, value->device);
  next->step = {{copy, {at::Tensor(), at::Tensor(), false}, value->device.type()},
                bytes,
                {{{1}, leaf_over(window, value->nbytes), bytes}},
                ops::Position{0}};
  next->step->sliceable = true;
  next->previous = std::move(value);
  return next;
}

Range bytes_of_tile(const Matrix& matrix, size_t index) {
  const auto tiles = matrix.tiles();
  return {tiles.first(index) * matrix.row_bytes(), (tiles.first(index) + tiles.size(index)) * matrix.row_bytes()};
}

// For each tile, where its reading of the logits begins. None unless that is always past all but the tile before it.
std::optional<std::vector<size_t>> first_reads(const Matrix& matrix, const Logits& logits) {
  std::vector<size_t> firsts;
  for (size_t index = 0; index < matrix.tiles().count(); ++index) {
    const Range read = lazy::Evaluation({{matrix.value, bytes_of_tile(matrix, index)}}).read_from(logits);
    firsts.push_back(read.empty() ? SIZE_MAX : read.begin);
    if (index > 0 && firsts.back() < bytes_of_tile(matrix, index - 1).begin) return std::nullopt;
  }
  return firsts;
}

// Each tile is written once nothing needs the logits in its place any more.
void compute_over(Matrix& matrix, Logits& logits, const Window& whole, c10::ArrayRef<size_t> first_reads) {
  Range waiting{};
  Window tile;
  auto write = [&] { lazy::copy_bytes(tile, whole, waiting), tile = {}, waiting.begin = waiting.end; };
  try {
    for (size_t index = 0; index < first_reads.size(); ++index) {
      if (first_reads[index] >= waiting.end) write();
      const Range range = bytes_of_tile(matrix, index);
      auto next = matrix.read(range);
      if (next.bytes.is_alias_of(whole.bytes)) next = copy_of(next, range);
      write();
      tile = std::move(next), waiting = range;
    }
    write();
  } catch (...) {
    logits.is_partly_overwritten = true;
    matrix.value = with_range(with_range(matrix.value, {0, waiting.begin}, whole), waiting, tile);
    throw;
  }
}

}  // namespace

lazy::ValuePtr leaf_over(Window window, size_t nbytes) {
  auto leaf = std::make_shared<lazy::Value>(nbytes, window.bytes.device());
  leaf->keeper = std::make_shared<Held>(std::move(window));
  return leaf;
}

MatrixPtr Matrix::of(const std::shared_ptr<Logits>& logits) {
  auto leaf = std::make_shared<lazy::Value>(logits->nbytes(), logits->device);
  leaf->keeper = logits;
  return std::make_shared<Matrix>(Matrix{*logits, std::move(leaf), {logits}});
}

Window Matrix::read(Range range) const { return lazy::Evaluation({{value, range}}).run({}); }

void Matrix::read_into(const Window& destination, Range range) const {
  const size_t tile = tiles().size(0) * row_bytes();
  for (Range part{range.begin, range.begin}; part.end < range.end;) {
    part = {part.end, range.end - part.end <= tile ? range.end : (part.end / tile + 1) * tile};
    lazy::Evaluation({{value, part}}).run({destination, part});
  }
}

void Matrix::rest() const {
  for (const auto& logits : sources)
    if (logits->product) logits->product->rest();
}

c10::Storage Matrix::compute_whole() {
  const auto afterwards = c10::make_scope_exit([&] { rest(); });
  const auto logits = sources.size() == 1 && sources[0]->whole.defined() ? sources[0] : nullptr;
  if (logits && !value->step) return logits->give_up_whole().storage();
  const bool fits_over_them = logits && !logits->is_partly_overwritten && nbytes() <= logits->nbytes();
  const auto firsts = fits_over_them ? first_reads(*this, *logits) : std::nullopt;
  if (!firsts) {
    const auto whole = new_window({0, nbytes()}, device);
    return read_into(whole, {0, nbytes()}), whole.bytes;
  }
  const auto room = logits->give_up_whole();
  if (!logits->away.value) logits->whole = room;
  compute_over(*this, *logits, {room.storage()}, *firsts);
  logits->whole.reset();
  return room.storage();
}

at::Tensor MatrixPort::take(const Part& part) {
  const size_t itemsize = part.packed.itemsize(), alignment = lazy::alignment_on(matrix_.device);
  if (part.runs.is_one() && part.nbytes() <= matrix_.tiles().largest() * matrix_.row_bytes()) {
    auto geometry = part.packed;
    geometry.offset = part.place.offset;
    const auto tile = matrix_.read(geometry.footprint()).over(geometry);
    if (tile.storage_offset() * itemsize % alignment == part.runs.offset % alignment) return tile;
    ops::BareKernels bare;
    return empty_tile(part, matrix_.device).copy_(tile);
  }
  const auto tile = empty_tile(part, matrix_.device);
  part.runs.for_each({0, part.nbytes()}, [&](size_t offset, size_t at, size_t size) {
    matrix_.read_into({tile.storage(), int64_t(tile.storage_offset() * itemsize + at - offset)},
                      {offset, offset + size});
  });
  return tile;
}

bool lies_in_rows(const at::Tensor& tensor) {
  const auto matrix = matrix_of(tensor);
  if (!matrix || tensor.dim() == 0 || tensor.numel() == 0 || tensor.scalar_type() != matrix->dtype ||
      tensor.stride(-1) != 1 || tensor.size(-1) > matrix->columns)
    return false;
  for (int64_t dim = tensor.dim() - 1, extent = 1; dim >= 0; --dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) < extent) return false;
    extent += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return true;
}

}  // namespace memkit::pieces
