#include "torch/pool/addresses.h"

#include <sys/mman.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include "core/sizes.h"
#include "torch/autograd_nodes.h"
#include "torch/locks.h"
#include "torch/pool/account.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lock.h"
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

// Whether anything but guarded tensors and tapes refers to the storage: a storage object, or a tensor made from one.
bool has_unguarded_owners(const Cell& cell, const c10::intrusive_ptr<lazy::LazyStorage>& storage) {
  if (compat::is_referred_to_by_python(*storage)) return true;
  // Two references are this function's own.
  return int64_t(compat::count_owners(c10::Storage(storage))) - 2 > storage->guards() + cell.tape_holds;
}

// A save needs room to bring its later tensors up to date, and training needs room whatever arrays are kept.
bool would_crowd_out_others(const Cell& cell) {
  const Account& account = *cell.account;
  return account.is_short_of(0) && account.exposed_bytes() + int64_t(cell.size) > account.limit() / 2;
}

}  // namespace

void lease_address(const CellPtr& cell, lazy::Asker asker) {
  const auto account = cell->account;
  const auto storage = cell->storage();
  if (has_other_memory(*cell)) return account->let_go(cell);
  AddressScope* scope = innermost_address_scope;
  const bool is_saving = AddressScope::is_saving();
  const bool is_autograds = torch::autograd::get_current_graph_task_id() >= 0 && !PyGILState_Check();
  if (!is_saving) writes::announce(c10::Storage(storage));
  if (is_saving && !account->device().is_cpu() && !cell->has_address_out()) {
    give_stand_in(cell);
  } else {
    // A weight's own tensor is asked by kernels, which would be slow on its home. An alias is asked for a copy.
    const bool is_for_a_copy = is_saving || storage->guards() > 1;
    const bool is_better_lent = would_crowd_out_others(*cell) || (is_saving && cell->place == Cell::Place::kAbsent);
    expose(cell, {.may_be_written = !is_saving,
                  .may_be_lent = is_for_a_copy && is_better_lent,
                  .is_crowding = !is_saving && account->overflow().has_ceiling() && would_crowd_out_others(*cell),
                  .is_for_this_stream = is_autograds && !cell->is_state()});
  }

  auto lease = std::static_pointer_cast<AddressLease>(asker.lease);
  const bool is_new = !lease || lease->has_ended || lease->cell != cell;
  if (is_new) asker.lease = lease = std::make_shared<AddressLease>(cell);
  if (LeasingForGood::active) {
    lease->lasts_with_its_tensor = true;
  } else if (scope && asker.serial < scope->first_new_tensor_) {
    if (is_new) scope->leases_.push_back(lease);
  } else if (is_autograds) {
    if (is_new) leases_of_nodes.push_back({lease, torch::autograd::get_current_node().get()});
  } else {
    lease->lasts_with_its_tensor = true;
  }
  if (is_saving && is_new && cell->place == Cell::Place::kLent && cell->lent_pages && cell->size >= kSmallestShedCell &&
      account->device().is_cpu()) {
    scope->lent_.emplace_back(cell, cell->lent_pages);
    if (!scope->shedding_) scope->shed_lent_pages();
  }
  if (!account->options().owns_results && account->room() < 0 && !is_saving &&
      !std::exchange(account->has_warned, true))
    TORCH_WARN("offloaded weights exceed their budget of ", readable_size(account->limit()),
               ". Something has their addresses, as arrays and CUDA graphs do, so they have to stay resident. Drop "
               "those arrays, or raise the budget.");
}

std::shared_ptr<void> lease_address_until_released(const CellPtr& cell) {
  writes::announce(c10::Storage(cell->storage()));
  expose(cell, {.may_be_written = true, .is_crowding = would_crowd_out_others(*cell)});
  return std::make_shared<AddressLease>(cell);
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

bool may_have_passing_leases() { return innermost_address_scope || torch::autograd::get_current_graph_task_id() >= 0; }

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
