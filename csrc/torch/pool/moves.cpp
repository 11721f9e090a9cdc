// How an account's cells come and go.
#include <c10/util/ScopeExit.h>

#include "torch/current_stream.h"
#include "torch/dry_run/placeholders.h"
#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/pool/account.h"
#include "torch/pool/addresses.h"
#include "torch/pool/exposure.h"
#include "torch/pool/source.h"

namespace memkit::pool {
namespace {

using Place = Cell::Place;

constexpr int kFetchesBeforeCaching = 2;
constexpr int64_t kStepsUntilCold = 3;
constexpr int64_t kTargetOverWindow = 10, kLargestWindow = 1 << 30;

bool is_pinned(const tiers::Stored& home) { return !home.value->step && home.value->bytes; }

}  // namespace

void Account::set_place(const CellPtr& cell, Place place) {
  auto count = [&](int sign) {
    const int64_t nbytes = sign * int64_t(cell->size);
    if (cell->place == Place::kResident || cell->place == Place::kExposed) cell_bytes_ += nbytes;
    if (cell->place == Place::kExposed) exposed_bytes_ += nbytes;
  };
  count(-1);
  if (cell->place == Place::kExposed) exposed_.erase(cell);
  if (place == Place::kExposed) exposed_.insert(cell);
  cell->place = place;
  if (cell->has_address_out()) cell->known_norm.reset();
  count(+1);
  if (place == Place::kResident) {
    adviser_.add(cell);
  } else {
    adviser_.remove(*cell);
  }
  if (audit_ && place == Place::kExposed && cell->address) {
    std::lock_guard lock(locks::watchers);
    audit_->freed(block_of(c10::Storage(cell->weak_storage.lock())));
  }
}

// The account counts this memory as a cell or under a claim, so neither it nor a pass's meter counts the block.
void Account::allocate(tiers::Buffer& buffer, size_t nbytes, const Runs& runs) {
  meter::ArenaUse::ThisThread in_arena;
  meter::Meter::leave_out(device_, [&] { mover_.allocate(buffer, nbytes, runs); });
}

tiers::Buffer Account::new_part(const tiers::Stored& home, const Runs& runs, size_t nbytes, bool fetches, bool urgent) {
  tiers::Buffer buffer{.home = home};
  allocate(buffer, nbytes, runs);
  if (fetches) mover_.fetch(buffer, urgent, runs);
  buffer.home = {};
  return buffer;
}

void Account::place(const CellPtr& cell, bool urgent, bool overwrites) {
  auto& buffer = cell->buffer;
  const bool reads = buffer.home.value && !overwrites;
  // A write to a mapping costs a fault for each page.
  if (reads && !cell->was_ever_written && mover_.engine().can_map(buffer.home)) {
    meter::ArenaUse::count_mapped(cell->size);  // First, so that the arena has given up as many pages.
    auto uncount = c10::make_scope_exit([&] { meter::ArenaUse::count_mapped(-int64_t(cell->size)); });
    mover_.map(buffer, urgent);
    uncount.release();
    cell->is_mapped = true;
    return set_place(cell, Place::kResident);
  }
  {
    allocating_thread_ = std::this_thread::get_id();
    auto reset = c10::make_scope_exit([&] { allocating_thread_ = std::thread::id(); });
    allocate(buffer, cell->size);
  }
  set_place(cell, Place::kResident);
  if (!reads) return;
  auto forget_a_failed_fetch = c10::make_scope_exit([&] { release_memory(cell); });
  mover_.fetch(buffer, urgent);
  forget_a_failed_fetch.release();
  ++cell->fetches;
}

void Account::bring_in(const CellPtr& cell, bool writes, bool overwrites) {
  if (writes) cell->note_write();
  if (cell->has_address_out()) return use_where_it_lies(cell, writes);
  auto& buffer = cell->buffer;
  const auto stream = current_stream(device_);
  if (cell->place == Place::kAbsent) place(cell, /*urgent=*/true, overwrites);
  auto forget_a_failed_fetch = c10::make_scope_exit([&] {
    if (!buffer.is_dirty) release_memory(cell);
  });
  mover_.use(buffer, stream);
  forget_a_failed_fetch.release();
  if (writes) {
    buffer.departure.order_before_unless_failed(stream);
    buffer.is_dirty = true;
  }
  cell->was_used = true;
  // Another thread's kernel may be reading the storage's address, so that is set only if it changes.
  if (const auto storage = cell->storage(); storage && (!storage->has_bytes() || cell->stand_in))
    storage->attach({buffer.resident.mutable_data(), device_});
}

void Account::release_memory(const CellPtr& cell) {
  if (const auto storage = cell->storage(); storage && storage->has_temporary_bytes() && !cell->stand_in)
    storage->drop_bytes();
  cell->was_used = false;
  set_place(cell, Place::kAbsent);
  mover_.release(cell->buffer);
  if (std::exchange(cell->is_mapped, false)) meter::ArenaUse::count_mapped(-int64_t(cell->size));
}

// A checkpoint cannot be mapped itself: its weights lie at any alignment, and it may be cut short.
bool Account::could_have_quicker_home(const Cell& cell) const {
  const auto& value = *cell.buffer.home.value;
  if (device_.is_cpu())
    return options_.may_cache && !cell.was_ever_written && !value.extent && mover_.engine().could_map(cell.size);
  return !mover_.is_dry() && !is_pinned(cell.buffer.home) && tiers::Engine::fits_in_pinned_share(cell.size);
}

// By value, since the adviser's queue that the cell may come from changes.
void Account::evict(CellPtr cell) {
  if (cell->place != Place::kResident) return;
  // The report of its death is waiting to be handled.
  if (cell->weak_storage.expired() && !cell->source) return release_memory(cell);
  auto& buffer = cell->buffer;
  if (cell->was_used && cell->fetches >= kFetchesBeforeCaching && !buffer.is_dirty && could_have_quicker_home(*cell)) {
    try {
      mover_.write_back(buffer);
    } catch (const std::system_error&) {
      options_.may_cache = false;  // The disk has no room. The weight still has its old home.
    }
  }
  if (buffer.is_dirty) mover_.write_back(buffer);
  if (const auto storage = cell->storage(); storage && mover_.is_dry())
    dry_run::add_flags(lazy::bytes_of(c10::Storage(storage)), dry_run::kMadeUp);
  release_memory(cell);
  if (device_.is_cpu() || mover_.is_dry() || !buffer.home.value || is_pinned(buffer.home) || !adviser_.expects(*cell) ||
      tiers::Engine::fits_in_pinned_share(cell->size))
    return;
  lacking_pinned_bytes_ += cell->size;
  if (adviser_.now() - demoted_at_ >= adviser_.period()) demote_cold_homes();
}

// Pinned memory is better spent on what moves in every step. So once in a step, as much of it as such state has lacked
// is taken from the cells that have been unused for longest.
void Account::demote_cold_homes() try {
  demoted_at_ = adviser_.now();
  int64_t lacking = std::exchange(lacking_pinned_bytes_, 0);
  std::vector<CellPtr> cold;
  for (const auto& cell : cells_)
    if (cell->place == Place::kAbsent && cell->tape_holds == 0 && cell->buffer.home.value.use_count() == 1 &&
        is_pinned(cell->buffer.home) && adviser_.time_unused(*cell) > kStepsUntilCold * adviser_.period())
      cold.push_back(cell);
  std::ranges::sort(cold, std::greater(), [&](const CellPtr& cell) { return adviser_.time_unused(*cell); });
  for (auto cell = cold.begin(); cell != cold.end() && lacking > 0; lacking -= (*cell++)->size)
    mover_.demote((*cell)->buffer);
} catch (const std::system_error&) {
  // The disk has no room, and the cell keeps the home that it has.
}

void Account::prefetch(const CellPtr& cell) {
  if (cell->place != Place::kAbsent || !cell->buffer.home.value || overflow_.is_needed_for(cell->size)) return;
  reserve(cell->size);
  start_fetching(cell);
}

int64_t Account::window() const {
  return options_.owns_results ? std::min(target() / kTargetOverWindow, kLargestWindow) : 0;
}

void Account::prefetch() {
  if (options_.prefetch == 0 || cell_bytes_ >= all_cell_bytes_ || is_closed_ || is_capturing()) return;
  if (options_.owns_results && std::exchange(prefetched_at_, adviser_.now()) == adviser_.now()) return;
  ska::flat_hash_set<const Cell*> ahead;
  int64_t bytes = 0, furthest = 0;
  adviser_.predict([&](const CellPtr& cell, int64_t distance) {
    const bool is_absent = cell->place == Place::kAbsent;
    const bool is_wanted = is_absent ? cell->buffer.home.value && !cell->is_read_in_parts
                                     : cell->place == Place::kResident && !cell->was_used;
    if (!is_wanted || cell->account.get() != this || cell->leases > 0 || ahead.count(cell.get())) return true;
    // What is too large for the room is left to its operator.
    if (is_absent && int64_t(cell->size) > room()) return true;
    // Tiles take the room, and so do the results of the operators before any cell but the first. Either would push the
    // cell out unused.
    bytes += cell->size;
    if (cell->source && cell->source->needs_tiles()) return false;
    if (is_absent) {
      if (options_.owns_results && bytes > room() / 2 && !ahead.empty()) return false;
      const int64_t lacking = used() - leaving_bytes() + int64_t(cell->size) - target();
      if (!adviser_.can_free(lacking, distance) || !evict_for(cell->size)) return false;
      start_fetching(cell);
    }
    ahead.insert(cell.get());
    furthest = distance;
    return ahead.size() < options_.prefetch || bytes < window();
  });
  if (!ahead.empty() && is_short_of(0) && mover_.stored_bytes() > 0 && !AddressScope::is_saving())
    write_behind(furthest);
}

// What goes next starts on its way now, so that nothing has to wait for its copy when the room is needed.
void Account::write_behind(int64_t least_distance) {
  auto spare = [&] { return target() - (used() - leaving_bytes()); };
  if (!options_.owns_results) {
    const auto [next, distance] = adviser_.best_to_evict();
    if (next && next->buffer.is_dirty && !next->source && distance > 0 && distance < UseOrder::kNever &&
        used() > limit_ / 4 * 3)
      mover_.write_back(next->buffer);
    return;
  }
  mover_.allow_leaving(limit_);
  while (spare() < window()) {
    const auto [next, distance] = adviser_.best_to_evict();
    if (!next || distance <= least_distance) break;
    evict(next);
  }
  evict_for(0);
}

}  // namespace memkit::pool
