// How cells join an account, and how they leave it.
#include "torch/compat.h"
#include "torch/current_stream.h"
#include "torch/dry_run/placeholders.h"
#include "torch/lazy/buffers.h"
#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/pool/account.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lease.h"
#include "torch/pool/pool.h"
#include "torch/pool/source.h"
#include "torch/writes/watch.h"

namespace memkit::pool {
namespace {

using Place = Cell::Place;

void stop_metering(Cell& cell, c10::Device device) {
  if (std::exchange(cell.is_metered, false)) meter::Meter::forget(device, &cell, cell.size);
}

}  // namespace

CellPtr Account::add_cell(const c10::Storage& storage, tiers::Buffer buffer) {
  auto cell = std::make_shared<Cell>();
  cell->account = shared_from_this();
  cell->weak_storage = storage.getWeakStorageImpl();
  cell->size = storage.nbytes();
  cell->buffer = std::move(buffer);
  static_cast<lazy::LazyStorage*>(storage.unsafeGetStorageImpl())->set_contents(cell);
  cells_.insert(cell);
  all_cell_bytes_ += cell->size;
  return cell;
}

c10::Storage Account::new_storage(size_t nbytes, tiers::Stored home, size_t misalignment) {
  auto storage = lazy::LazyStorage::provided_by(Pool::of(device_), nbytes, device_, misalignment);
  if (mover_.is_dry()) dry_run::add_flags(lazy::bytes_of(storage), dry_run::kBorn | dry_run::kMadeUp);
  add_cell(storage, {.home = std::move(home)});
  return storage;
}

c10::Storage Account::make_cell_of(const c10::Storage& real) {
  const size_t nbytes = real.nbytes();
  if (real.device() != device_) {
    auto home = mover_.engine().new_home(nbytes, 0, mover_.folder());
    mover_.engine().store_part(home, 0, real, {});
    home.written.wait();
    return new_storage(nbytes, std::move(home));
  }
  const size_t misalignment = device_.is_cpu() ? lazy::misalignment_of(real) : 0;
  auto storage = lazy::LazyStorage::provided_by(Pool::of(device_), nbytes, device_, misalignment);
  add_cell_over(storage, real);
  return storage;
}

void Account::adopt(lazy::LazyStorage& storage, const c10::Storage& real) {
  if (lazy::RecipeLock nothing_is_being_computed; true) storage.hand_over(Pool::of(device_), storage.value());
  add_cell_over(c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)), real);
}

void Account::add_cell_over(const c10::Storage& storage, const c10::Storage& real) {
  if (mover_.is_dry()) dry_run::add_flags(lazy::bytes_of(storage), dry_run::add_flags(lazy::bytes_of(real), 0));
  if (const auto home = overflow_.home_of(real)) {
    const auto cell = add_cell(storage, {.home = *home});
    cell->is_metered = meter::Meter::rename(device_, block_of(real), cell.get());
    return;
  }
  const auto cell = add_cell(storage, {.resident = real, .is_dirty = true, .owner = current_stream(device_)});
  forget_block(block_of(real));
  cell->is_metered = meter::Meter::rename(device_, block_of(real), cell.get());
  set_place(cell, Place::kResident);
  bring_in(cell, /*writes=*/false);
}

at::Tensor Account::make_cell_of_result(at::Tensor result) {
  if (!result.defined() || !ops::is_ordinary(result.key_set())) return result;
  if (lazy::LazyStorage::of(result)) return lazy::guarded_if_lazy(std::move(result));
  const auto& real = lazy::storage_of(result);
  const auto& impl = *result.unsafeGetTensorImpl();
  const bool is_fresh = compat::has_no_other_owner(result) && typeid(impl) == typeid(c10::TensorImpl) && real &&
                        !compat::has_other_owners(real) &&
                        !compat::is_referred_to_by_python(*real.unsafeGetStorageImpl()) && real.nbytes() > 0 &&
                        result.device() == device_;
  // A model's account needs even the smallest cells, since it spreads through them.
  if (!is_fresh || is_closed_ || (options_.covers_process && real.nbytes() < Cell::kSmall)) return result;
  if (is_capturing()) return result;
  // Pinned, shared and mapped memory must stay what it is. The account has seen none of that being allocated.
  if (counts_blocks_ && !forget_block(block_of(real)) && !overflow_.home_of(real)) return result;
  return lazy::guarded_twin(result, make_cell_of(real));
}

void Account::take_from_other_account(const CellPtr& cell) {
  const auto other = cell->account;
  catch_up(*cell);
  const auto place = cell->place;
  if (place == Place::kResident) {
    // The other account's mover has ordered its copies against its own streams only.
    other->mover_.use(cell->buffer, current_stream(device_));
    cell->buffer.departure.order_before_unless_failed(current_stream(device_));
    if (std::lock_guard lock(locks::watchers); other->audit_) other->audit_->freed(block_of(cell->buffer.resident));
  }
  other->remove(cell);
  cell->account = shared_from_this();
  cells_.insert(cell);
  all_cell_bytes_ += cell->size;
  set_place(cell, place);
  if (cell->has_address_out()) lingering.push_back(cell);
}

void Account::inherit_from(Account& earlier) {
  for (const auto& cell : std::vector(earlier.cells_.begin(), earlier.cells_.end())) catch_up(*cell);
  for (const auto& cell : std::vector(earlier.cells_.begin(), earlier.cells_.end())) take_from_other_account(cell);
  evict_for(0);
}

std::vector<at::Tensor> Account::take_state(const std::vector<at::Tensor>& tensors, const std::vector<int64_t>& keys) {
  std::unordered_map<const c10::StorageImpl*, c10::Storage> in_pool;
  std::vector<std::pair<c10::Storage, lazy::ValuePtr>> recipes;
  std::vector<at::Tensor> result;
  for (const auto& tensor : tensors) {
    TORCH_CHECK(!mover_.is_dry() || dry_run::add_flags(tensor, 0) & dry_run::kBorn,
                "a dry run cannot model offloading a model from before it. Build the model inside the dry run.");
    auto& storage = in_pool[lazy::storage_of(tensor).unsafeGetStorageImpl()];
    const auto cell = cell_of(tensor);
    const auto recipe = storage || cell ? nullptr : lazy::recipe_of(tensor);
    if (storage) {
      // It shares its storage with an earlier one.
    } else if (cell && tensor.device() == device_) {
      if (cell->account.get() != this) take_from_other_account(cell);
      storage = lazy::storage_of(tensor);
    } else if (cell) {
      catch_up(*cell);
      if (cell->leases == 0) cell->account->evict(cell);
      storage =
          cell->place == Place::kAbsent ? new_storage(cell->size, cell->buffer.home) : make_cell_of(tensor.storage());
    } else if (!recipe || !recipe->device.is_cpu()) {
      storage = make_cell_of(tensor.storage());
    } else if (device_.is_cpu()) {
      storage = lazy::storage_of(tensor);
      recipes.emplace_back(storage, recipe);
    } else {
      storage = new_storage(recipe->nbytes, {recipe});
    }
    result.push_back(lazy::guarded_if_lazy(Geometry::of(tensor).over(storage)));
    if (used() > target()) evict_for(0);
  }
  // Nothing can fail from here on, so lazy storages change in place only now.
  for (const auto& [storage, recipe] : recipes) {
    auto no_recipe = std::make_shared<lazy::Value>(recipe->nbytes, device_);
    no_recipe->misalignment = recipe->misalignment;
    add_cell(storage, {.home = {recipe}});
    lazy::RecipeLock nothing_is_being_computed;
    static_cast<lazy::LazyStorage*>(storage.unsafeGetStorageImpl())->hand_over(Pool::of(device_), no_recipe);
  }
  // Backwards, so that of several tensors over one storage, the first names it.
  for (size_t index = result.size(); index-- > 0;) {
    const auto cell = cell_of(result[index]);
    stop_metering(*cell, device_);
    adviser_.set_key(cell, keys.at(index));
  }
  // A new gradient takes its place in the order of a step.
  if (result.size() == 1) adviser_.note_use(cell_of(result[0]));
  return result;
}

void Account::remove(const CellPtr& cell) {
  set_place(cell, Place::kAbsent);
  if (cells_.erase(cell)) all_cell_bytes_ -= cell->size;
  cell->key = -1;
  std::erase(lingering, cell);
}

void Account::let_go(const CellPtr& cell) {
  const auto storage = cell->storage();
  if (!storage) return;
  if (!has_other_memory(*cell)) {
    writes::announce(c10::Storage(storage));
    expose(cell, {.may_be_written = true, .must_be_on_device = true});
  }
  storage->keep_bytes();
  stop_metering(*cell, device_);
  discard(cell);
}

// Nothing tells the pool when a storage object is resized, as FSDP2 does to free gathered weights.
void Account::let_go_of_resized() {
  std::vector<CellPtr> resized;
  for (const auto& cell : exposed_)
    if (cell->leases == 0 && has_other_memory(*cell)) resized.push_back(cell);
  for (const auto& cell : resized) let_go(cell);
}

void Account::let_go_lazily(const CellPtr& cell) {
  const auto storage = cell->storage();
  if (!storage) return;
  catch_up(*cell);
  if (cell->has_address_out() || cell->leases > 0) return let_go(cell);
  evict(cell);
  cell->buffer.home.written.wait();
  if (lazy::RecipeLock nothing_is_being_computed; true) {
    storage->hand_over(nullptr, cell->buffer.home.value);
    storage->set_contents(nullptr);
  }
  stop_metering(*cell, device_);
  discard(cell);
}

void Account::notice_death(const CellPtr& cell) {
  stop_metering(*cell, device_);
  cells_.erase(cell);
  all_cell_bytes_ -= cell->size;
  cell->is_dead = true;
  if (const auto source = cell->source) return source->notice_death();
  discard(cell);
}

void Account::discard(const CellPtr& cell) {
  const auto keep_this_alive = shared_from_this();
  cell->buffer.home.value = {};
  if (cell->place == Place::kResident) release_memory(cell);
  if (std::exchange(cell->is_mapped, false)) meter::ArenaUse::count_mapped(-int64_t(cell->size));
  remove(cell);
  cell->buffer = {};
  cell->lent_pages = {};
  cell->borrowed_pages = {};
  cell->account.reset();
}

void Account::close() {
  is_closed_ = true;
  stop_counting_blocks();
  arena_.reset();
  mover_.allow_leaving(0);
}

}  // namespace memkit::pool
