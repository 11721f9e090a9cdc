#include "torch/pool/lease.h"

#include <c10/util/ScopeExit.h>

#include <ranges>
#include <unordered_set>

#include "torch/pool/account.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lock.h"
#include "torch/pool/source.h"

namespace memkit::pool {
namespace {

// A smaller cell is read sooner than another thread could be woken for it.
constexpr size_t kSmallestReadWithoutLock = 1 << 20;

thread_local const Lease* latest_lease = nullptr;

Lease::Items items_of(const std::vector<CellPtr>& cells) {
  Lease::Items items;
  for (const auto& cell : cells) items.push_back({cell});
  return items;
}

// The operands of one operator may belong to several accounts.
void reserve_for_absent_cells(const Lease::Items& items) {
  std::unordered_map<Account*, size_t> missing;
  std::unordered_set<const Cell*> seen;
  for (const auto& [cell, writes, used_bytes] : items)
    if (takes_room_when_used(*cell) && seen.insert(cell.get()).second) missing[cell->account.get()] += cell->size;
  for (const auto& [account, nbytes] : missing) account->reserve(nbytes);
}

}  // namespace

Lease::Lease(const Items& items) : Lease(items, kWhereThereIsRoom) {}

Lease::Lease(const Items& items, std::optional<Lock>& lock) : Lease(items, kOnlyStarted) {
  tiers::Transfers reads;
  for (const auto& item : items_)
    if (!item.cell->buffer.arrival.has_host_finished()) reads.push_back(item.cell->buffer.arrival);
  if (!reads.empty()) {
    lock.reset();
    for (const auto& read : reads | std::views::reverse) read.wait_for_host();
    lock.emplace();
  }
  for (const auto& [cell, writes, used_bytes] : items_)
    if (cell->account && cell->size >= kSmallestReadWithoutLock) cell->account->bring_in(cell, writes);
}

Lease Lease::without_fetching(const std::vector<CellPtr>& cells) { return {items_of(cells), kNone}; }

Lease Lease::on_device(const CellPtr& cell) { return {{{cell}}, kToDevice}; }

Lease::Lease(const Items& items, Fetching fetching) : outer_(latest_lease) {
  const bool fetches = fetching != kNone;
  if (std::ranges::none_of(items, [](const Item& item) { return bool(item.cell); })) return;
  Lock lock;
  for (const auto& [cell, writes, used_bytes] : items) {
    if (!cell || !cell->account || !fetches) continue;
    if (has_other_memory(*cell)) cell->account->let_go(cell);
    if (cell->account && cell->account->is_capturing()) expose_for_good(cell);
    catch_up(*cell);
  }
  for (const Account* earlier = nullptr; const auto& [cell, writes, used_bytes] : items)
    if (fetching >= kWhereThereIsRoom && cell && cell->account &&
        std::exchange(earlier, cell->account.get()) != cell->account.get())
      cell->account->overflow().lend_operands(items);
  for (const auto& item : items) {
    if (!item.cell || !item.cell->account) continue;
    items_.push_back(item);
    ++item.cell->leases;
    item.cell->latest_leaseholder = std::this_thread::get_id();
    item.cell->account->adviser().note_use(item.cell);
  }
  if (items_.empty()) return;
  latest_lease = this;
  auto undo = c10::make_scope_exit([&] { end(); });
  reserve_for_absent_cells(items_);
  for (const auto& [cell, writes, used_bytes] : items_) {
    if (!fetches) break;
    if (writes) cell->note_write();  // Before it is placed, since a cell that is written is not mapped.
    // The reading thread may need the recipes' lock.
    const bool can_wait =
        fetching == kOnlyStarted && cell->size >= kSmallestReadWithoutLock && !lazy::RecipeLock::held_by_this_thread();
    if (!can_wait) cell->account->bring_in(cell, writes);
    if (cell->place == Cell::Place::kAbsent) cell->account->start_fetching(cell);
  }
  undo.release();
}

Lease::~Lease() {
  if (items_.empty()) return;
  Lock lock;
  end();
}

void Lease::end() noexcept {
  latest_lease = outer_;
  for (const auto& [cell, writes, used_bytes] : items_) {
    cell->latest_leaseholder = std::thread::id();
    if (--cell->leases > 0 || !cell->account) continue;
    // An operator that resizes a storage gives it memory of its own.
    if (has_other_memory(*cell)) {
      cell->account->let_go(cell);
    } else {
      restore_stand_in(cell);
      if (cell->has_overflowed) report_end_of_address_leases(cell);
    }
  }
}

int64_t Lease::resident_bytes_of_this_thread(const Account& account) {
  std::unordered_set<const Cell*> seen;
  int64_t total = 0;
  for (const Lease* lease = latest_lease; lease; lease = lease->outer_)
    for (const auto& [cell, writes, used_bytes] : lease->items_)
      if (cell->account.get() == &account && cell->place == Cell::Place::kResident && seen.insert(cell.get()).second)
        total += cell->size;
  return total;
}

size_t Lease::largest_of_this_thread() {
  size_t largest = 0;
  for (const Lease* lease = latest_lease; lease; lease = lease->outer_)
    for (const auto& item : lease->items_) largest = std::max(largest, item.cell->size);
  return largest;
}

bool Lease::is_held_by_this_thread(const Cell& cell) {
  if (cell.latest_leaseholder == std::this_thread::get_id()) return true;
  for (const Lease* lease = latest_lease; lease; lease = lease->outer_)
    if (std::ranges::any_of(lease->items_, [&](const Item& item) { return item.cell.get() == &cell; })) return true;
  return false;
}

}  // namespace memkit::pool
