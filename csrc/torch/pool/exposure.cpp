#include "torch/pool/exposure.h"

#include <sys/mman.h>

#include "core/sizes.h"
#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/pinned/driver.h"
#include "torch/pool/account.h"
#include "torch/pool/lease.h"
#include "torch/pool/source.h"
#include "torch/writes/watch.h"

namespace memkit::pool {
namespace {

using Place = Cell::Place;

void give_to_storage(const CellPtr& cell, c10::DataPtr memory, Place place) {
  cell->address = memory.get();
  cell->allocation = memory.get_context();
  cell->storage()->attach(std::move(memory));
  cell->account->set_place(cell, place);
}

c10::DataPtr owning_pointer(const c10::Storage& memory, void* address, c10::Device device) {
  return c10::InefficientStdFunctionContext::makeDataPtr(address, [memory](void*) {}, device);
}

void expose_resident(const CellPtr& cell, bool is_for_this_stream = false) {
  auto& buffer = cell->buffer;
  const auto device = cell->account->device();
  // The host waits if the taker may use the memory on any stream.
  const auto waiter = current_stream(is_for_this_stream ? device : c10::kCPU);
  buffer.arrival.order_before(waiter);
  buffer.arrival = {};
  std::exchange(buffer.departure, {}).order_before_unless_failed(waiter);
  const auto memory = std::exchange(buffer.resident, {});
  // Only the allocator's own pointer answers to `record_stream`.
  const bool is_ours_alone = memory.use_count() == 1;
  auto pointer =
      is_ours_alone ? std::move(memory.mutable_data_ptr()) : owning_pointer(memory, memory.mutable_data(), device);
  give_to_storage(cell, std::move(pointer), Place::kExposed);
  for (auto stream : buffer.other_streams) writes::record_stream(c10::Storage(cell->storage()), stream);
}

// In parts, since the cell may be larger than the room.
void copy_to_a_new_home(Cell& cell) {
  Account& account = *cell.account;
  auto& mover = account.mover();
  auto home = mover.engine().new_home(cell.size, mover.misalignment(cell.buffer), mover.folder());
  const size_t step = std::min<size_t>(std::max<int64_t>(account.room() / 2, 1 << 12), cell.size);
  const Claim room(cell.account, step);
  for (size_t begin = 0; begin < cell.size; begin += step) {
    auto part =
        account.new_part(cell.buffer.home, begin, std::min(step, cell.size - begin), /*fetches=*/true, /*urgent=*/true);
    mover.write_part(part, home, begin);
    home.written.wait();
  }
  cell.buffer.home = home;
}

// The pages of the cell's file, which the system can drop. Writing one makes a private copy of it.
c10::DataPtr pages_of_home(Cell& cell) {
  const bool is_dry = cell.account->mover().is_dry();
  if (!is_dry && !cell.buffer.home.value->extent) copy_to_a_new_home(cell);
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

bool has_shared_pages(const Cell& cell) { return cell.borrowed_pages && !cell.borrowed_pages->is_private(); }

bool is_home_its_own(const Cell& cell) {
  const auto& value = cell.buffer.home.value;
  return value.use_count() == 1 && value->extent.use_count() == 1 + bool(cell.borrowed_pages) &&
         !value->extent->may_be_seen_by_another_process();
}

// Pages that were borrowed for reading may be of a home that others have too.
void allow_writes(Cell& cell) {
  if (!std::exchange(cell.may_be_written, true) && cell.borrowed_pages && !is_home_its_own(cell))
    cell.borrowed_pages->make_private();
}

// Writes reach the home itself.
c10::DataPtr borrowed_pages_of_home(Cell& cell, bool may_be_written) {
  cell.buffer.home.written.wait();
  if (!cell.buffer.home.value->extent || (may_be_written && !is_home_its_own(cell))) copy_to_a_new_home(cell);
  const auto& value = *cell.buffer.home.value;
  const auto pages = cell.borrowed_pages =
      std::make_shared<BorrowedPages>(value.extent, value.misalignment + cell.size);
  return c10::InefficientStdFunctionContext::makeDataPtr(
      pages->data() + value.misalignment, [pages](void*) {}, c10::kCPU);
}

bool lend(const CellPtr& cell, c10::function_ref<c10::DataPtr(Cell&)> on_the_cpu) try {
  if (cell->leases > 0) return false;
  cell->account->evict(cell);
  if (!cell->buffer.home.value) return false;
  auto memory = cell->account->device().is_cpu() ? on_the_cpu(*cell) : pinned_home(*cell);
  if (!memory) return false;
  give_to_storage(cell, std::move(memory), Place::kLent);
  return true;
} catch (const std::system_error&) {
  return false;  // The disk is full, so the bytes have to be in memory.
}

}  // namespace

void evict_to_read_in_parts(const CellPtr& cell) {
  cell->account->evict(cell);
  if (cell->buffer.home.value && cell->buffer.home.value->step) copy_to_a_new_home(*cell);
}

bool lend_without_room(const CellPtr& cell, bool may_be_written, size_t used_bytes) {
  if (!cell->storage()) return false;
  if (!lend(cell, [&](Cell& lent) { return borrowed_pages_of_home(lent, may_be_written); })) return false;
  cell->account->mover().count_use_in_place(cell->buffer.home, used_bytes, may_be_written);
  cell->may_be_written = may_be_written;
  std::erase(cell->account->lingering, cell);  // Or making room would take the address back at once.
  return cell->has_overflowed = true;
}

void take_address_back(const CellPtr& cell, lazy::LazyStorage& storage) {
  Account& account = *cell->account;
  auto& buffer = cell->buffer;
  const bool is_written = std::exchange(cell->may_be_written, false);
  cell->address = cell->allocation = nullptr;
  cell->lent_pages = {};
  const bool is_home_written = !account.device().is_cpu() || has_shared_pages(*cell);
  cell->borrowed_pages = {};
  if (std::exchange(cell->has_overflowed, false)) wait_for_kernels(current_stream(account.device()));
  if (cell->place == Place::kLent && (is_home_written || !is_written)) {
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

void give_stand_in(const CellPtr& given) {
  Cell& cell = *given;
  if (cell.stand_in) return;
  void* addresses = mmap(nullptr, cell.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, addresses != MAP_FAILED, "cannot reserve ", cell.size, " bytes of address space.");
  cell.stand_in.reset(addresses, [size = cell.size](void* mapped) { munmap(mapped, size); });
  restore_stand_in(given);
}

void take_stand_in_back(Cell& cell, lazy::LazyStorage& storage) {
  if (std::exchange(cell.stand_in, nullptr) && cell.leases == 0) storage.drop_bytes();
}

void expose(const CellPtr& cell, Exposure wanted) {
  const auto storage = cell->storage();
  const auto device = cell->account->device();
  take_stand_in_back(*cell, *storage);
  if (cell->place == Place::kLent && wanted.must_be_on_device && cell->address_leases == 0 && !device.is_cpu())
    take_address_back(cell, *storage);
  if (!cell->has_address_out()) {
    catch_up(*cell);
    const auto& overflow = cell->account->overflow();
    const bool steps_aside = wanted.is_crowding && device.is_cpu() && overflow.is_possible_for(cell->size);
    const bool overflows = !wanted.must_be_on_device && (steps_aside || overflow.is_needed_for(cell->size));
    if (!(overflows && lend_without_room(cell, wanted.may_be_written, cell->size)) &&
        !(wanted.may_be_lent && lend(cell, &pages_of_home))) {
      const auto lease = Lease::on_device(cell);
      expose_resident(cell, wanted.is_for_this_stream);
    }
  }
  if (wanted.must_be_on_device && cell->borrowed_pages) cell->borrowed_pages->make_private();
  if (wanted.may_be_written) allow_writes(*cell);
}

void expose_for_good(const CellPtr& cell) {
  TORCH_CHECK(cell->place != Place::kAbsent && !cell->source && !cell->stand_in, "a tensor of ",
              readable_size(cell->size),
              " is offloaded, and cannot be fetched during graph capture. Raise the budget until all that the "
              "graph uses fits, or call memkit.materialize() on those tensors before capturing.");
  if (cell->place == Place::kResident) {
    pinned::RelaxedCapture may_wait;
    expose_resident(cell);
  }
  cell->may_be_written = true;
  if (!std::exchange(cell->is_captured, true)) ++cell->address_leases;
}

void use_where_it_lies(const CellPtr& cell, bool writes) {
  if (writes) allow_writes(*cell);
  // The operator brings the pages of a lent file into memory.
  if (takes_room_when_used(*cell)) cell->account->set_place(cell, Place::kExposed);
  if (cell->place == Place::kExposed) cell->account->mover().use(cell->buffer, current_stream(cell->account->device()));
}

bool takes_room_when_used(const Cell& cell) {
  return cell.place == Place::kAbsent ||
         (cell.place == Place::kLent && cell.account->device().is_cpu() && !has_shared_pages(cell));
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

void restore_stand_in(const CellPtr& cell) {
  const auto storage = cell->stand_in && cell->leases == 0 ? cell->storage() : nullptr;
  if (!storage) return;
  if (cell->has_overflowed) take_address_back(cell, *storage);
  storage->attach({cell->stand_in.get(), cell->account->device()});
}

}  // namespace memkit::pool
