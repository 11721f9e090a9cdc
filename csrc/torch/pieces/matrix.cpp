#include "torch/pieces/matrix.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "torch/current_stream.h"
#include "torch/lazy/call.h"
#include "torch/locks.h"
#include "torch/ops/facts.h"
#include "torch/pool/account.h"
#include "torch/pool/lease.h"
#include "torch/pool/lock.h"
#include "torch/pool/scope.h"

namespace memkit::pieces {
namespace {

// What is left of a matrix when computing it over its own logits has failed halfway.
class PartlyWhole final : public Matrix {
 public:
  PartlyWhole(MatrixPtr rest, at::Tensor done) : Matrix(*rest), rest_(std::move(rest)), done_(std::move(done)) {
    source_rows.assign(rows, -1);  // Nothing may be computed over the logits again.
  }

  at::Tensor read(const Rows& wanted) const override {
    std::vector<at::Tensor> found;
    for (int64_t row : wanted) found.push_back(row < done_.size(0) ? done_.narrow(0, row, 1) : rest_->read({row}));
    return at::cat(found);
  }

 private:
  const MatrixPtr rest_;
  const at::Tensor done_;
};

// Where it can, in the memory of the logits, each row once nothing needs that any more. If that fails, `replace` gets a
// matrix that still has all the values.
at::Tensor compute_whole(const MatrixPtr matrix, c10::function_ref<void(MatrixPtr)> replace) {
  const auto logits = matrix->sources.size() == 1 ? matrix->sources[0] : std::dynamic_pointer_cast<Logits>(matrix);
  if (logits == matrix && logits->whole.defined()) return logits->give_up_whole();
  bool in_place =
      logits && logits->whole.defined() && matrix->rows <= logits->rows &&
      matrix->columns * c10::elementSize(matrix->dtype) <= logits->columns * c10::elementSize(logits->dtype);
  for (int64_t row = 0; in_place && row < matrix->rows; ++row) in_place = matrix->source_rows[row] >= row;

  const auto geometry = Geometry::contiguous({matrix->rows, matrix->columns}, matrix->dtype);
  const auto room = in_place ? logits->give_up_whole() : at::Tensor();
  const auto whole = in_place ? geometry.over(room.storage())
                              : at::empty(geometry.sizes, at::TensorOptions(matrix->dtype).device(matrix->device));
  if (in_place && !logits->away.value) logits->whole = room;
  const auto tiles = matrix->tiles();
  for (size_t index = 0; index < tiles.count(); ++index) {
    try {
      auto tile = matrix->read(span(tiles.first(index), tiles.size(index)));
      whole.narrow(0, tiles.first(index), tiles.size(index)).copy_(tile.is_alias_of(whole) ? tile.clone() : tile);
    } catch (...) {
      if (in_place && index > 0) replace(std::make_shared<PartlyWhole>(matrix, whole.narrow(0, 0, tiles.first(index))));
      throw;
    }
  }
  if (in_place) logits->whole.reset();
  return whole;
}

class InPieces;
InPieces* provider_of(const at::Tensor& tensor);

class InPieces final : public lazy::Provider, public std::enable_shared_from_this<InPieces> {
 public:
  InPieces(MatrixPtr matrix, bool is_dry) : is_dry_(is_dry) { set(std::move(matrix)); }
  ~InPieces() override { set(nullptr); }

  void set(MatrixPtr next) {
    std::lock_guard lock(locks::residency);
    count(next, +1), count(matrix, -1);
    matrix = std::move(next);
  }

  // Whatever reads the bytes asks for them.
  void run(const lazy::Call&, c10::function_ref<void()> body) override { body(); }
  bool offloads() const override { return false; }

  void make_real(lazy::LazyStorage& storage) override {
    if (make_whole(storage)) storage.materialize();
  }

  void give_address(lazy::LazyStorage& storage, lazy::Asker asker) override {
    if (make_whole(storage)) storage.provider()->give_address(storage, asker);
  }

  // Returns whether the storage has become a cell. If there is no budget for that, it has its bytes for good.
  bool make_whole(lazy::LazyStorage& storage) {
    const auto keep_this_alive = shared_from_this();
    std::lock_guard lock(locks::residency);
    if (!matrix) return bool(storage.contents());
    ops::BareKernels bare;
    Pretending pretending(is_dry_);
    const auto charged = charge_its_account();
    const auto bytes = compute_whole(matrix, [this](MatrixPtr rest) { set(std::move(rest)); }).storage();
    const auto account = charged ? pool::Scope::current() : nullptr;
    const bool joins = account && !account->is_closed() && bytes.nbytes() == storage.nbytes();
    if (joins) {
      pool::Lock of_the_pool;
      account->adopt(storage, bytes);
    } else {
      storage.attach(std::move(bytes.mutable_data_ptr()));
      storage.keep_bytes();
    }
    set(nullptr);
    return joins;
  }

  bool takes_over(const lazy::Call& call) override {
    Pretending pretending(is_dry_);
    const auto charged = charge_its_account();
    const bool is_composite = call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    if (is_composite) return !call.autograd_is_watching() && run_in_pieces(call.op, call.stack);
    if (ops::facts_of(call.op).reads_only_shapes) return false;
    call.with_offloaded_operands([&] {
      call.run_with([&](const ops::Intercepted& below) {
        if (run_in_pieces(below.op, below.stack)) return;
        pool::Lease::Items cells;
        for (const auto& operand : call.operands) {
          if (auto* provider = provider_of(operand.tensor))
            provider->make_whole(*lazy::LazyStorage::of(operand.tensor));
          lazy::update_key(operand.tensor);
          cells.push_back({pool::cell_of(operand.tensor), operand.written});
        }
        const pool::Lease lease(cells);
        below.run();
      });
    });
    return true;
  }

  MatrixPtr matrix;

 private:
  const bool is_dry_;

  // The loss may be computed outside the model's call.
  std::optional<pool::Scope> charge_its_account() const {
    const auto* logits =
        !matrix || matrix->sources.empty() ? dynamic_cast<Logits*>(matrix.get()) : matrix->sources[0].get();
    if (!logits || !logits->account) return std::nullopt;
    return std::optional<pool::Scope>(std::in_place, logits->account);
  }

  static void count(const MatrixPtr& matrix, int change) {
    if (auto* logits = dynamic_cast<Logits*>(matrix.get())) logits->tensors += change;
    if (matrix)
      for (const auto& logits : matrix->sources) logits->tensors += change;
  }
};

InPieces* provider_of(const at::Tensor& tensor) {
  const auto* storage = tensor.defined() ? lazy::LazyStorage::of(tensor) : nullptr;
  return storage ? dynamic_cast<InPieces*>(storage->provider().get()) : nullptr;
}

}  // namespace

tiers::Stored new_home(const Matrix& matrix) {
  const size_t nbytes = matrix.rows * matrix.columns * c10::elementSize(matrix.dtype);
  if (Pretending::active) return {std::make_shared<lazy::Value>(nbytes, c10::kCPU)};
  return tiers::Engine::of(matrix.device).new_home(nbytes, 0, matrix.folder);
}

at::Tensor Logits::read(const Rows& wanted) const {
  const int64_t count = wanted.size();
  const bool is_one_run = count > 0 && wanted.back() - wanted[0] == count - 1;
  if (is_one_run) return whole.defined() ? whole.narrow(0, wanted[0], count) : load_run(wanted[0], count);
  const auto tile = at::empty({count, columns}, at::TensorOptions(dtype).device(device));
  for_each_run(wanted, [&](int64_t first, int64_t length) {
    const auto part = tile.narrow(0, first, length);
    whole.defined() ? void(part.copy_(whole.narrow(0, wanted[first], length)))
                    : void(Loading(away, wanted[first] * columns * tile.itemsize(), part).finish());
  });
  return tile;
}

// While tiles are read in order, the next one arrives as this one is computed.
at::Tensor Logits::load_run(int64_t first, int64_t count) const {
  const size_t row_bytes = columns * c10::elementSize(dtype);
  auto start = [&](int64_t row, int64_t length) {
    const auto tile = at::empty({length, columns}, at::TensorOptions(dtype).device(device));
    return std::make_unique<Loading>(away, row * row_bytes, tile);
  };
  std::lock_guard lock(locks::residency);
  auto loading = std::exchange(ahead_, nullptr);
  if (!loading || loading->offset != first * row_bytes || loading->dense.size(0) < count ||
      loading->stream != current_stream(device))
    loading = nullptr, loading = start(first, count);
  const int64_t end = first + count;
  if (std::exchange(latest_end_, end) == first && end < rows && !device.is_cpu() && count <= tiles().largest())
    ahead_ = start(end, std::min(tiles().largest(), rows - end));
  return loading->finish().narrow(0, 0, count);
}

at::Tensor Logits::give_up_whole() {
  if (tensors > 1) store_whole();
  return std::exchange(whole, {});
}

void Logits::store_whole() {
  auto home = new_home(*this);
  Storing(home, device, /*lag=*/0).add(0, whole);
  away = home;
}

const void* Logits::idle_block() const {
  const bool is_idle = whole.defined() && whole.use_count() == 1 && whole.storage().use_count() == 1;
  return is_idle ? pool::block_of(whole.storage()) : nullptr;
}

void Logits::evict() {
  Pretending pretending(account->mover().is_dry());
  store_whole();
  whole.reset();
}

std::optional<View> View::of(const at::Tensor& tensor) {
  auto matrix = matrix_of(tensor);
  if (!matrix || tensor.dim() == 0 || tensor.numel() == 0 || tensor.scalar_type() != matrix->dtype ||
      tensor.stride(-1) != 1)
    return std::nullopt;
  const int64_t width = matrix->columns, offset = tensor.storage_offset();
  View view{std::move(matrix), {offset / width}, offset % width, tensor.size(-1)};
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) % width) return std::nullopt;
    Rows rows;
    for (int64_t row : view.rows)
      for (int64_t index = 0; index < tensor.size(dim); ++index)
        rows.push_back(row + index * tensor.stride(dim) / width);
    view.rows = std::move(rows);
  }
  const bool is_in_order = std::ranges::adjacent_find(view.rows, std::greater_equal()) == view.rows.end();
  return is_in_order && view.first_column + view.columns <= width ? std::optional(std::move(view)) : std::nullopt;
}

at::Tensor View::read(const Rows& wanted) const {
  Rows own;
  for (int64_t row : wanted) own.push_back(rows[row]);
  return matrix->read(own).narrow(1, first_column, columns);
}

at::Tensor View::read(int64_t first, int64_t count) const {
  return matrix->read({rows.begin() + first, rows.begin() + first + count}).narrow(1, first_column, columns);
}

MatrixPtr matrix_of(const at::Tensor& tensor) {
  auto* provider = provider_of(tensor);
  return provider ? provider->matrix : nullptr;
}

void set_matrix(const at::Tensor& tensor, MatrixPtr matrix) { provider_of(tensor)->set(std::move(matrix)); }

at::Tensor tensor_of(MatrixPtr matrix, c10::IntArrayRef sizes) {
  const auto geometry = Geometry::contiguous(sizes, matrix->dtype);
  const auto device = matrix->device;
  return lazy::guarded_if_lazy(geometry.over(lazy::LazyStorage::provided_by(
      std::make_shared<InPieces>(std::move(matrix), Pretending::active), geometry.footprint().end, device, 0)));
}

}  // namespace memkit::pieces
