// Unlocking waits for the whole device, so a deleter must not do it. The deleter only notes that the storage is gone.
// The memory stays allocated, and so safe for unfinished copies, until a background thread has unlocked it.
#include "torch/pinned/in_place.h"

#include <map>
#include <thread>

#include "torch/compat.h"
#include "torch/locks.h"
#include "torch/pinned/driver.h"
#include "torch/pinned/host_allocator.h"

namespace memkit::pinned {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(50);

struct LockedRange {
  c10::DataPtr original;  // Taken from the storage, which gets our deleter in its place.
  // Torch knows shared memory by its deleter, so there the storage is held and watched, and not changed.
  c10::Storage watched;
  size_t nbytes = 0;
  std::atomic<bool> dropped = false;

  bool is_garbage() const { return watched ? !compat::has_other_owners(watched) : dropped.load(); }
};

auto& ranges = *new std::map<void*, std::unique_ptr<LockedRange>>;
std::atomic<bool> sweeper_running = false, sweep_wanted = false;
bool stopped = false;

// Returns whether anything has to be looked at again later.
bool sweep() {
  std::lock_guard lock(locks::page_locks);
  if (stopped || ranges.empty()) return false;
  std::vector<std::unique_ptr<LockedRange>> garbage;  // Freeing may need the GIL, so it comes after the gate.
  auto gate = outside_capture();
  if (!gate) return true;
  bool watching = false;
  for (auto range = ranges.begin(); range != ranges.end();) {
    if (!range->second->is_garbage()) {
      watching |= bool((range++)->second->watched);
      continue;
    }
    page_lock().unlock(range->first);
    garbage.push_back(std::move(ranges.extract(range++).mapped()));
  }
  return watching;
}

void wake_sweeper() noexcept {
  sweep_wanted = true;
  if (sweeper_running.exchange(true)) return;
  try {
    std::thread([] {
      do {
        while (sweep_wanted.exchange(false)) {
          if (sweep()) sweep_wanted = true;
          std::this_thread::sleep_for(kPollInterval);
        }
        sweeper_running = false;
      } while (sweep_wanted && !sweeper_running.exchange(true));
    }).detach();
  } catch (const std::system_error&) {
    sweeper_running = false;  // The next call that pins, or empties the cache, sweeps.
  }
}

void note_dropped(void* context) {
  if (in_forked_child()) return;
  static_cast<LockedRange*>(context)->dropped = true;
  wake_sweeper();
}

}  // namespace

bool lock_in_place(const c10::Storage& storage, bool shared) {
  std::lock_guard lock(locks::page_locks);
  void* address = storage.mutable_data();
  {
    auto gate = outside_capture();
    TORCH_CHECK(gate, "memory cannot be locked in place during graph capture. Use memkit.pin(), which copies.");
    if (!page_lock().lock(address, storage.nbytes())) return false;
  }
  auto& range = *(ranges[address] = std::make_unique<LockedRange>());
  range.nbytes = storage.nbytes();
  if (shared) {
    range.watched = storage;
    wake_sweeper();
  } else {
    range.original = storage.set_data_ptr({address, &range, &note_dropped, c10::kCPU});
  }
  return true;
}

bool unlock_in_place(const c10::Storage& storage) {
  std::lock_guard lock(locks::page_locks);
  auto found = ranges.find(const_cast<void*>(storage.data()));
  if (found == ranges.end()) return false;
  auto& range = *found->second;
  bool is_owner = range.watched ? range.watched.is_alias_of(storage) : storage.data_ptr().get_context() == &range;
  if (!is_owner) return false;
  {
    auto gate = outside_capture();
    TORCH_CHECK(gate, "memory cannot be unlocked during graph capture.");
    page_lock().unlock(found->first);
  }
  if (!range.watched) storage.set_data_ptr(std::move(range.original)).release_context();
  ranges.erase(found);
  return true;
}

size_t locked_in_place_bytes() {
  std::lock_guard lock(locks::page_locks);
  size_t total = 0;
  for (const auto& [address, range] : ranges) total += range->is_garbage() ? 0 : range->nbytes;
  return total;
}

void unlock_dropped() { sweep(); }

void stop_unlocking() {
  std::lock_guard lock(locks::page_locks);
  stopped = true;
}

}  // namespace memkit::pinned
