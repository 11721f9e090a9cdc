#include "torch/pool/addresses.h"

#include <sys/mman.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include "torch/autograd_nodes.h"
#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/locks.h"
#include "torch/pinned/driver.h"
#include "torch/pinned/host_allocator.h"
#include "torch/pool/account.h"
#include "torch/pool/lease.h"
#include "torch/pool/lock.h"
#include "torch/pool/source.h"
#include "torch/writes/watch.h"

namespace memkit::pool {

struct AddressLease {
  explicit AddressLease(CellPtr leased) : cell(std::move(leased)) { ++cell->address_leases; }
  ~AddressLease() { end(); }

  void end() noexcept {
    if (!has_ended.exchange(true) && --cell->address_leases == 0) report_end_of_address_leases(cell);
  }

  const CellPtr cell;
  std::atomic<bool> has_ended = false;
  std::atomic<bool> lasts_with_its_tensor = false;  // Whatever scope or node it was first taken in.
};

namespace {

using Place = Cell::Place;

constexpr size_t kSmallestShedCell = 256 << 10;
constexpr std::chrono::milliseconds kBetweenSheddings(2);

struct NodeLease {
  std::weak_ptr<AddressLease> lease;
  const void* node;
};

thread_local AddressScope* innermost_address_scope = nullptr;
thread_local std::vector<NodeLease> leases_of_nodes;

void end_early(const std::weak_ptr<AddressLease>& weak) {
  if (const auto lease = weak.lock(); lease && !lease->lasts_with_its_tensor) lease->end();
}

void give_to_storage(const CellPtr& cell, c10::DataPtr memory, Place place) {
  cell->address = memory.get();
  cell->allocation = memory.get_context();
  cell->storage()->attach(std::move(memory));
  cell->account->set_place(cell, place);
}

c10::DataPtr owning_pointer(const c10::Storage& memory, void* address, c10::Device device) {
  return c10::InefficientStdFunctionContext::makeDataPtr(address, [memory](void*) {}, device);
}

void expose_on_device(const CellPtr& cell) {
  auto& buffer = cell->buffer;
  const auto device = cell->account->device();
  const Lease lease({{cell}});
  // The taker may use the memory on any stream.
  buffer.arrival.wait();
  buffer.arrival = {};
  buffer.home.written.order_before_unless_failed(current_stream(c10::kCPU));
  const auto memory = std::exchange(buffer.resident, {});
  // Only the allocator's own pointer answers to `record_stream`.
  const bool is_ours_alone = memory.use_count() == 1;
  auto pointer =
      is_ours_alone ? std::move(memory.mutable_data_ptr()) : owning_pointer(memory, memory.mutable_data(), device);
  give_to_storage(cell, std::move(pointer), Place::kExposed);
  for (auto stream : buffer.other_streams) writes::record_stream(c10::Storage(cell->storage()), stream);
}

// In parts, since the cell may be larger than the room.
void move_home_to_a_scratch_file(Cell& cell) {
  Account& account = *cell.account;
  auto& mover = account.mover();
  auto home = mover.engine().new_home(cell.size, mover.misalignment(cell.buffer), mover.folder());
  const size_t step = std::min<size_t>(std::max<int64_t>(account.room() / 2, 1 << 12), cell.size);
  const Claim room(cell.account, step);
  for (size_t begin = 0; begin < cell.size; begin += step) {
    const Range range{begin, std::min(begin + step, cell.size)};
    auto part = account.new_part(cell.buffer.home, range, /*fetches=*/true, /*urgent=*/true);
    mover.write_part(part, home, begin);
    home.written.wait();
  }
  cell.buffer.home = home;
}

// The pages of the cell's file, which the system can drop. Writing one makes a private copy of it.
c10::DataPtr pages_of_home(Cell& cell) {
  const bool is_dry = cell.account->mover().is_dry();
  if (!is_dry && !cell.buffer.home.value->extent) move_home_to_a_scratch_file(cell);
  cell.lent_pages = is_dry ? lazy::reserve(cell.size, {}) : tiers::Engine::map_untouched(cell.buffer.home);
  return owning_pointer(cell.lent_pages, cell.lent_pages.mutable_data(), c10::kCPU);
}

// Pinned memory that is the cell's alone, at the address that it has for the device. Null if there is none.
c10::DataPtr pinned_home(Cell& cell) {
  auto& home = cell.buffer.home;
  const auto device = cell.account->device();
  if (cell.account->mover().is_dry()) return {};
  home.written.wait();
  if (home.value->step || !home.value->bytes || home.value.use_count() > 1) {
    auto value = std::make_shared<lazy::Value>(cell.size, c10::kCPU);
    value->bytes = tiers::Engine::pinned_within_share(cell.size);
    if (!value->bytes) return {};
    tiers::Engine::of(c10::kCPU).fetch(home, value->bytes, {}, /*urgent=*/true);
    home = {value};
  }
  void* address = pinned::address_on(device, home.value->bytes.mutable_data());
  return address ? owning_pointer(home.value->bytes, address, device) : c10::DataPtr();
}

bool lend(const CellPtr& cell) try {
  if (cell->leases > 0) return false;
  cell->account->evict(cell);
  auto memory = cell->account->device().is_cpu() ? pages_of_home(*cell) : pinned_home(*cell);
  if (!memory) return false;
  give_to_storage(cell, std::move(memory), Place::kLent);
  return true;
} catch (const std::system_error&) {
  return false;  // The disk is full, so the bytes have to be in memory.
}

void take_address_back(const CellPtr& cell, lazy::LazyStorage& storage) {
  Account& account = *cell->account;
  auto& buffer = cell->buffer;
  const bool is_written = std::exchange(cell->may_be_written, false);
  cell->address = cell->allocation = nullptr;
  cell->lent_pages = {};
  if (cell->place == Place::kLent && (!account.device().is_cpu() || !is_written)) {
    // A GPU's kernels have written the home itself.
    if (is_written) buffer.home.written = tiers::Transfer::end_of(current_stream(account.device()));
    storage.drop_bytes();
    return account.set_place(cell, Place::kAbsent);
  }
  void* address = storage._mutable_data_ptr_no_checks().get();
  buffer.resident = {c10::Storage::use_byte_size_t{}, cell->size, storage.set_data_ptr({address, account.device()})};
  buffer.is_dirty |= is_written;
  cell->was_ever_written |= is_written;
  account.set_place(cell, Place::kResident);
  // The taker's kernels are known only to be on its current stream.
  account.mover().use(buffer, current_stream(account.device()));
}

// Whether anything but guarded tensors and tapes refers to the storage: a storage object, or a tensor made from one.
bool has_unguarded_owners(const Cell& cell, const c10::intrusive_ptr<lazy::LazyStorage>& storage) {
  if (compat::is_referred_to_by_python(*storage)) return true;
  // Two references are this function's own.
  return int64_t(compat::count_owners(c10::Storage(storage))) - 2 > storage->guards() + cell.tape_holds;
}

void give_stand_in(Cell& cell) {
  if (cell.stand_in) return;
  void* addresses = mmap(nullptr, cell.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, addresses != MAP_FAILED, "cannot reserve ", cell.size, " bytes of address space.");
  cell.stand_in.reset(addresses, [size = cell.size](void* mapped) { munmap(mapped, size); });
  restore_stand_in(cell);
}

void take_stand_in_back(Cell& cell, lazy::LazyStorage& storage) {
  if (std::exchange(cell.stand_in, nullptr) && cell.leases == 0) storage.drop_bytes();
}

// A save needs room to bring its later tensors up to date, and training needs room whatever arrays are kept.
bool would_crowd_out_others(const Cell& cell) {
  const Account& account = *cell.account;
  return account.is_short_of(0) && account.exposed_bytes() + int64_t(cell.size) > account.limit() / 2;
}

}  // namespace

void expose(const CellPtr& cell, Exposure wanted) {
  const auto storage = cell->storage();
  const auto device = cell->account->device();
  take_stand_in_back(*cell, *storage);
  if (cell->place == Place::kLent && wanted.must_be_on_device && cell->address_leases == 0 && !device.is_cpu())
    take_address_back(cell, *storage);
  if (!cell->has_address_out()) {
    catch_up(*cell);
    if (!wanted.may_be_lent || !lend(cell)) expose_on_device(cell);
  }
  cell->may_be_written |= wanted.may_be_written;
}

void use_where_it_lies(const CellPtr& cell, bool writes) {
  cell->may_be_written |= writes;
  // The operator brings the pages of a lent file into memory.
  if (takes_room_when_used(*cell)) cell->account->set_place(cell, Place::kExposed);
  if (cell->place == Place::kExposed) cell->account->mover().use(cell->buffer, current_stream(cell->account->device()));
}

bool takes_room_when_used(const Cell& cell) {
  return cell.place == Place::kAbsent || (cell.place == Place::kLent && cell.account->device().is_cpu());
}

bool has_other_memory(const Cell& cell) {
  if (cell.place == Place::kAbsent || cell.stand_in) return false;
  const auto storage = cell.storage();
  if (!storage || !storage->has_bytes()) return false;
  const auto& memory = storage->_mutable_data_ptr_no_checks();
  if (cell.place == Place::kResident)
    return memory.get() != cell.buffer.resident.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return memory.get() != cell.address || memory.get_context() != cell.allocation || storage->nbytes() != cell.size;
}

void restore_stand_in(const Cell& cell) {
  if (!cell.stand_in || cell.leases > 0) return;
  if (const auto storage = cell.storage()) storage->attach({cell.stand_in.get(), cell.account->device()});
}

void lease_address(const CellPtr& cell, lazy::Asker asker) {
  const auto account = cell->account;
  const auto storage = cell->storage();
  if (has_other_memory(*cell)) return account->let_go(cell);
  AddressScope* scope = innermost_address_scope;
  const bool is_saving = AddressScope::is_saving();
  if (!is_saving) writes::announce(c10::Storage(storage));
  if (is_saving && !account->device().is_cpu() && !cell->has_address_out()) {
    give_stand_in(*cell);
  } else {
    // A weight's own tensor is asked by kernels, which would be slow on its home. An alias is asked for a copy.
    const bool is_for_a_copy = is_saving || storage->guards() > 1;
    const bool is_better_lent = would_crowd_out_others(*cell) || (is_saving && cell->place == Place::kAbsent);
    expose(cell, {.may_be_written = !is_saving, .may_be_lent = is_for_a_copy && is_better_lent});
  }

  auto lease = std::static_pointer_cast<AddressLease>(asker.lease);
  const bool is_new = !lease || lease->has_ended || lease->cell != cell;
  if (is_new) asker.lease = lease = std::make_shared<AddressLease>(cell);
  const bool is_autograds = torch::autograd::get_current_graph_task_id() >= 0 && !PyGILState_Check();
  if (scope && asker.serial < scope->first_new_tensor_) {
    if (is_new) scope->leases_.push_back(lease);
  } else if (is_autograds) {
    if (is_new) leases_of_nodes.push_back({lease, torch::autograd::get_current_node().get()});
  } else {
    lease->lasts_with_its_tensor = true;
  }
  if (is_saving && is_new && cell->place == Place::kLent && cell->size >= kSmallestShedCell &&
      account->device().is_cpu()) {
    scope->lent_.emplace_back(cell, cell->lent_pages);
    if (!scope->shedding_) scope->shed_lent_pages();
  }
  if (!account->options().owns_results && account->room() < 0 && !is_saving &&
      !std::exchange(account->has_warned, true))
    TORCH_WARN("offloaded weights exceed their budget of ", account->limit(),
               " bytes. Something has their addresses, as arrays, torch.compile and custom kernels do, so they have to "
               "stay resident.");
}

void try_to_take_address_back(const CellPtr& cell) {
  const auto storage = cell->storage();
  if (!storage || !cell->account || cell->address_leases > 0 || (!cell->has_address_out() && !cell->stand_in)) return;
  if (has_other_memory(*cell)) return cell->account->let_go(cell);
  if (cell->leases == 0 && !has_unguarded_owners(*cell, storage))
    return cell->stand_in ? take_stand_in_back(*cell, *storage) : take_address_back(cell, *storage);
  if (!std::ranges::count(cell->account->lingering, cell)) cell->account->lingering.push_back(cell);
}

void end_addresses_of_finished_nodes() {
  std::erase_if(leases_of_nodes, [](const NodeLease& each) {
    if (each.node && each.node == torch::autograd::get_current_node().get()) return false;
    end_early(each.lease);
    return true;
  });
}

AddressScope::AddressScope(Use use)
    : is_saving_(use == kSaving || is_saving()),
      first_new_tensor_(lazy::next_tensor_serial()),
      outer_(std::exchange(innermost_address_scope, this)) {}

void AddressScope::end() {
  stop_collecting();
  if (shedding_) without_gil([&] { shedding_.reset(); });
  lent_.clear();
  for (const auto& lease : std::exchange(leases_, {})) end_early(lease);
}

void AddressScope::stop_collecting() {
  if (std::exchange(is_collecting_, false)) innermost_address_scope = outer_;
}

bool AddressScope::is_saving() { return innermost_address_scope && innermost_address_scope->is_saving_; }

// A save reads all that it is lent, and the pages would stay in the process until it ends. They are handed back to the
// page cache all the time instead.
void AddressScope::shed_lent_pages() {
  shedding_.emplace([this](std::stop_token stop) {
    const uintptr_t page = getpagesize();
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kBetweenSheddings)) {
      std::unique_lock lock(locks::residency, std::try_to_lock);
      if (!lock) continue;
      for (const auto& [weak, pages] : lent_) {
        const auto cell = weak.lock();
        if (!cell || !cell->account || cell->may_be_written ||
            cell->lent_pages.unsafeGetStorageImpl() != pages.unsafeGetStorageImpl())
          continue;
        const auto start = reinterpret_cast<uintptr_t>(pages.data());
        madvise(reinterpret_cast<void*>(start / page * page), start % page + cell->size, MADV_DONTNEED);
      }
    }
  });
}

}  // namespace memkit::pool
