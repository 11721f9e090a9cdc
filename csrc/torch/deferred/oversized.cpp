// An operator whose operands and results have no room together goes through in tiles, from a tier to a tier.
#include <ATen/ops/empty_strided.h>

#include <bit>

#include "torch/deferred/streamed_cell.h"
#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/ops/facts.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pieces/trials.h"
#include "torch/pool/addresses.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lock.h"
#include "torch/pool/scope.h"
#include "torch/pool/source.h"
#include "torch/writes/watch.h"

namespace memkit::deferred {
namespace {

using pool::Cell;
using pool::CellPtr;
using split::Split;
using split::Tiling;

// Where no operand is fetched twice, larger tiles gain nothing. They only push other cells out, and miss the caches.
constexpr int64_t kRoomThatIsEnough = 32 << 20;

// A proof holds for one size of tiles, so the room is rounded down to 2^k or 1.5 * 2^k. An eighth stays for small
// cells.
int64_t room_for_tiles(int64_t room) {
  const int64_t most = std::max<int64_t>(room - room / 8, 1), power = std::bit_floor(uint64_t(most));
  return most >= power + power / 2 ? power + power / 2 : power;
}

std::optional<Tiling> tiling_of(Split split, int64_t room) {
  if (!split.foresee_result()) return std::nullopt;
  if (split.reads_each_element != Split::kOften && room > kRoomThatIsEnough)
    if (auto tiling = Tiling::within(split, kRoomThatIsEnough)) return tiling;
  return Tiling::within(std::move(split), room);
}

// A quick guess that errs upwards. Small operands may broadcast to any size, as a column and a row do.
int64_t most_bytes_of(const lazy::Call& call, int64_t cell_bytes) {
  const int64_t growth = Split::most_growth(call.op);
  if (growth == 0) return 0;
  c10::DimVector from_last;
  for (const auto& operand : call.operands) {
    const auto sizes = operand.tensor.sizes();
    from_last.resize(std::max(from_last.size(), sizes.size()), 1);
    for (size_t dim = 0; dim < sizes.size(); ++dim) from_last[dim] = std::max(from_last[dim], sizes.rbegin()[dim]);
  }
  const double elements = std::accumulate(from_last.begin(), from_last.end(), 1.0, std::multiplies());
  return std::max<int64_t>(cell_bytes * growth, std::min(elements * sizeof(double), 0x1p60));
}

bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == lazy::storage_of(tensor).nbytes();
}

// A large cell is written to a new home, so all of it must be written. Nothing may read what an earlier tile has
// written.
bool can_write_in_tiles(const lazy::Call& call) {
  for (const auto& [position, tensor, is_written] : call.operands) {
    if (!is_written) continue;
    const auto cell = pool::cell_of(tensor);
    if (!lazy::Call::may_write(tensor) || !tensor.is_non_overlapping_and_dense() ||
        (cell && cell->size >= pool::kSmallestOutside && !fills_its_storage(tensor)))
      return false;
    for (const auto& other : call.operands)
      if (lazy::storage_of(other.tensor).unsafeGetStorageImpl() == lazy::storage_of(tensor).unsafeGetStorageImpl() &&
          Geometry::of(other.tensor) != Geometry::of(tensor))
        return false;
  }
  return true;
}

// One split of the call. Its cells stay resident as far as the tiles leave room, and the others stream.
class Stage {
 public:
  Stage(std::shared_ptr<pool::Account> account, const lazy::Call& call, const Tiling& tiling)
      : account_(std::move(account)), tiling_(tiling) {
    pool::Lock lock;
    spare_ = std::min(account_->overflow().room(), account_->room()) - tiling.nbytes();
    std::vector<CellPtr> cells;
    for (const auto& operand : call.operands)
      if (const auto cell = pool::cell_of(operand.tensor); cell && !std::ranges::count(cells, cell))
        cells.push_back(cell);
    std::ranges::stable_sort(cells, {}, &Cell::size);
    pool::Lease::Items kept;
    for (const auto& cell : cells) {
      pool::catch_up(*cell);
      if (cell->has_address_out()) pool::try_to_take_address_back(cell);
      auto writes_it = [&](const auto& operand) { return operand.written && pool::cell_of(operand.tensor) == cell; };
      const bool is_written = std::ranges::any_of(call.operands, writes_it);
      keeps(cell) ? kept.push_back({cell, is_written})
                  : void(streamed_.try_emplace(cell, cell, /*reads=*/true, is_written));
    }
    lease_.emplace(kept);
    int64_t claimed = 0;
    for (const auto& operand : tiling.split.operands) {
      const auto found = streamed_.find(pool::cell_of(operand.tensor));
      if (found == streamed_.end()) {
        ports_.push_back(std::make_unique<pieces::TensorPort>(operand.tensor, operand.reads, operand.writes));
        continue;
      }
      claimed += tiling.operand_bytes(ports_.size());
      ports_.push_back(found->second.port(operand.reads, operand.writes));
    }
    claim_.emplace(account_, claimed);
  }

  // Sets those of `results` that this split makes. If it fails, no cell that streams has changed.
  void run(torch::jit::Stack& results) {
    const auto& split = tiling_.split;
    std::map<size_t, std::pair<Geometry, tiers::Stored>> away;
    const auto uncut = pieces::run_split(tiling_, ports_, [&](size_t result, const Geometry& tiled) {
      const auto whole = split.result.value_or(tiled);
      const int64_t nbytes = whole.footprint().end;
      if (size_t(nbytes) < pool::kSmallestOutside || nbytes <= spare_) {
        spare_ -= nbytes;
        results[result] =
            at::empty_strided(whole.sizes, whole.strides, at::TensorOptions(whole.dtype).device(split.device()));
        return std::unique_ptr<pieces::Port>(
            new pieces::TensorPort(results[result].toTensor(), /*reads=*/false, /*writes=*/true));
      }
      pool::Lock lock;
      auto& mover = account_->mover();
      auto& home = (away[result] = {whole, mover.engine().new_home(nbytes, 0, mover.folder())}).second;
      return std::unique_ptr<pieces::Port>(new pieces::HomePort(*account_, {}, /*reads=*/false, &home));
    });
    for (size_t result = 0; result < uncut.size(); ++result)
      if (!uncut[result].isNone()) results[result] = uncut[result];
    pool::Lock lock;
    for (auto& [result, made] : away) results[result] = tensor_over(made.first, std::move(made.second));
    for (auto& [cell, streamed] : streamed_) streamed.finish();
  }

 private:
  bool keeps(const CellPtr& cell) {
    int64_t cost = cell->size;
    bool is_tiled = false;
    const auto& operands = tiling_.split.operands;
    const auto first = tiling_.tile(0);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (pool::cell_of(operands[i].tensor) != cell) continue;
      is_tiled = true;
      if (first.operands[i].runs.is_one()) cost -= tiling_.operand_bytes(i);  // Its tiles are views.
    }
    const bool must_stay = !is_tiled || cell->size < pool::kSmallestOutside || cell->has_address_out() ||
                           cell->leases > 0 || cell->stand_in || cell->account != account_ ||
                           pool::has_other_memory(*cell);
    if (!must_stay && cost > (cell->place == Cell::Place::kResident ? std::max<int64_t>(spare_, 0) : 0)) return false;
    if (!cell->has_address_out()) spare_ -= cost;
    return true;
  }

  at::Tensor tensor_over(const Geometry& geometry, tiers::Stored home) const {
    const auto storage = account_->new_storage(geometry.footprint().end, std::move(home));
    const auto cell = pool::cell_of(storage);
    meter::Meter::count(account_->device(), cell.get(), cell->size);
    cell->is_metered = true;
    return lazy::guarded_if_lazy(geometry.over(storage));
  }

  const std::shared_ptr<pool::Account> account_;
  const Tiling& tiling_;
  int64_t spare_;
  std::map<CellPtr, StreamedCell> streamed_;
  std::optional<pool::Lease> lease_;
  std::optional<pool::Claim> claim_;
  pieces::Ports ports_;
};

void run_whole(const lazy::Call& call, const ops::Intercepted& below) {
  pool::Lease::Items items;
  for (const auto& operand : call.operands)
    items.push_back({pool::cell_of(operand.tensor), operand.written, operand.tensor.nbytes()});
  const pool::Lease lease(items);
  below.run();
}

void run_stages(const std::shared_ptr<pool::Account>& account, const lazy::Call& call,
                const std::vector<Tiling>& stages, torch::jit::Stack& stack) {
  const auto& schema = call.op.schema();
  // A gradient that no split makes was not asked for.
  torch::jit::Stack results(schema.returns().size(), at::Tensor());
  if (const ops::InsideKernel inside; true)
    for (const auto& tiling : stages) Stage(account, call, tiling).run(results);
  if (schema.is_mutable()) results[0] = ops::arguments_of(call.op, stack)[0];
  torch::jit::drop(stack, schema.arguments().size());
  std::ranges::move(results, std::back_inserter(stack));
}

}  // namespace

std::function<void()> plan_tiles(pool::Account& account, const lazy::Call& call) {
  auto& overflow = account.overflow();
  if (!overflow.has_ceiling() || ops::IsInsideKernel::active) return nullptr;
  c10::SmallVector<const Cell*, 4> cells;
  int64_t cell_bytes = 0;
  for (const auto& operand : call.operands) {
    const auto cell = pool::cell_of(operand.tensor);
    if (cell ? cell->account.get() != &account : bool(lazy::LazyStorage::of(operand.tensor))) return nullptr;
    // A tensor without dimensions stays among the arguments, so all of its cell would have to be resident.
    if (cell && operand.tensor.dim() == 0 && cell->size >= pool::kSmallestOutside) return nullptr;
    if (!cell || std::ranges::count(cells, cell.get()) || cell->place == Cell::Place::kExposed) continue;
    cells.push_back(cell.get());
    cell_bytes += cell->size;
  }
  const auto scope = pool::Scope::current();
  if (!overflow.is_needed_for(most_bytes_of(call, cell_bytes)) || ops::facts_of(call.op).reads_only_shapes ||
      (scope && scope.get() != &account) || meter::Meter::leaving_out_depth() > 0 || call.is_under_dispatch_mode() ||
      ops::Substitute::is_waiting() || ops::only_calls_others(call.op))
    return nullptr;

  auto splits = Split::of(call.op, call.arguments());
  int64_t nbytes = cell_bytes, workspace = 0;
  for (const auto& split : splits)
    nbytes += split.result_bytes, workspace = std::max(workspace, split.workspace_factor * split.result_bytes);
  if (splits.empty() || splits[0].device() != account.device() || !overflow.is_needed_for(nbytes + workspace) ||
      !can_write_in_tiles(call))
    return nullptr;
  std::vector<Tiling> stages;
  for (auto& split : splits) {
    auto tiling = tiling_of(std::move(split), room_for_tiles(std::min(overflow.room(), account.room())));
    if (!tiling) return nullptr;
    stages.push_back(std::move(*tiling));
  }
  for (const auto& operand : call.operands)
    if (operand.written && !ops::InterceptGuard::announces_writes()) writes::announce(lazy::storage_of(operand.tensor));

  return [account = account.shared_from_this(), &call, stages = std::move(stages), nbytes] {
    std::optional<pool::Scope> charged;
    if (!pool::Scope::current()) charged.emplace(account);
    auto kernel = [&](const ops::Intercepted& below) {
      const c10::impl::ExcludeDispatchKeyGuard leases_are_taken_here(ops::kTensorKey);
      const auto folder = (pool::Lock(), account->mover().folder());
      auto is_exact = [&](const Tiling& each) {
        return pieces::splits_exactly(each, folder, pieces::Trial::kIfWorthIt);
      };
      if (!std::ranges::all_of(stages, is_exact)) return run_whole(call, below);
      run_stages(account, call, stages, below.stack);
      pool::Lock(), account->overflow().note_tiles(call.op.operator_name().name, nbytes);
    };
    // A head's product is better taken in pieces together with its loss.
    call.run_with(kernel, /*gives_way=*/true);
  };
}

}  // namespace memkit::deferred
