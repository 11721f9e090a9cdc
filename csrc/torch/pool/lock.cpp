#include "torch/pool/lock.h"

#include "torch/locks.h"
#include "torch/pool/account.h"
#include "torch/pool/addresses.h"

namespace memkit::pool {
namespace {

struct Report {
  CellPtr cell;
  bool is_death;
};

auto& reports = *new std::vector<Report>;  // Under `locks::watchers`.
std::atomic<bool> has_reports = false;
thread_local int depth = 0;

// Handling one report may let other storages die.
void handle_reports() noexcept {
  while (has_reports.exchange(false)) {
    std::vector<Report> taken;
    if (std::lock_guard lock(locks::watchers); true) taken.swap(reports);
    for (const auto& [cell, is_death] : taken) {
      const auto account = cell->account;
      if (!account) continue;
      try {
        if (is_death) {
          account->notice_death(cell);
        } else {
          try_to_take_address_back(cell);
        }
      } catch (const std::exception&) {
        // The device has shut down, or belongs to the parent process.
      }
    }
  }
}

void report(Report event) noexcept {
  if (std::lock_guard lock(locks::watchers); true) reports.push_back(std::move(event));
  has_reports = true;
  // Freeing a cell may wait for the thread that reads recipes, which takes the recipes' lock.
  if (depth > 0 || lazy::RecipeLock::held_by_this_thread() || !locks::residency.try_lock()) return;
  std::lock_guard held(locks::residency, std::adopt_lock);
  Lock handles_reports;
}

}  // namespace

Lock::Lock() {
  locks::residency.lock();
  if (++depth == 1) handle_reports();
}

Lock::~Lock() {
  if (depth == 1) handle_reports();
  --depth;
  locks::residency.unlock();
}

bool Lock::is_held_by_this_thread() { return depth > 0; }

void report_death(CellPtr cell) noexcept { report({std::move(cell), true}); }
void report_end_of_address_leases(CellPtr cell) noexcept { report({std::move(cell), false}); }

}  // namespace memkit::pool
