// A cell is the contents of one storage, wherever those bytes are at the moment.
//
// All tensors over the storage share its cell, so moving the bytes cuts no alias off. Unless a comment says otherwise,
// the fields need a `pool::Lock`.
#pragma once

#include <list>
#include <thread>

#include "core/borrowed_pages.h"
#include "torch/lazy/tensor.h"
#include "torch/tiers/mover.h"

namespace memkit::pool {

class Account;
class Evictable;
class Source;
struct Cell;
using CellPtr = std::shared_ptr<Cell>;

// What a call gives for a gradient as it is now.
struct KnownNorm {
  std::shared_ptr<const ops::CapturedCall> call;
  Geometry of;
  c10::Stream stream;
  c10::IValue result;
};

struct Cell : lazy::Contents {
  enum class Place {
    kAbsent,    // The bytes are in the buffer's home.
    kResident,  // They are in the buffer's memory, which says whether they are arriving, clean or dirty.
    kExposed,   // Code outside the dispatcher has their address, so they stay. The storage owns the memory.
    kLent,      // That code has the address of their home, which takes nothing from the budget.
  };

  static constexpr size_t kSmall = 4096;  // Evicting a smaller one frees next to nothing, and takes a page of a file.

  std::shared_ptr<Account> account;  // Null once the cell has left the pool.
  c10::weak_intrusive_ptr<c10::StorageImpl> weak_storage{c10::intrusive_ptr<c10::StorageImpl>()};
  size_t size = 0;
  Place place = Place::kAbsent;
  tiers::Buffer buffer;
  std::shared_ptr<Source> source;  // Work that must be done before the bytes are read, if there is any.
  bool is_dead = false;            // Its storage has died. Only a source can still need the bytes.

  // State is what outlives a pass. Its key is the same in each step, as for every gradient of one weight.
  int64_t key = -1;
  int tape_holds = 0;  // The references that tapes have to the storage.

  // These are read without the lock.
  std::atomic<int> leases = 0, address_leases = 0, collectives = 0;
  std::atomic<std::thread::id> latest_leaseholder;

  // While it is exposed or lent.
  const void *address = nullptr, *allocation = nullptr;  // To tell whether the storage still has that memory.
  bool may_be_written = false;
  c10::Storage lent_pages;                        // On the CPU, the mapping of its home.
  std::shared_ptr<BorrowedPages> borrowed_pages;  // In its place, if the cell has no room even while it is used.
  bool has_overflowed = false;
  bool is_captured = false;  // By a CUDA graph, whose lease never ends.
  // While a GPU's tensor is being saved, the addresses that stand for its own. They can only be compared.
  std::shared_ptr<void> stand_in;

  bool is_gradient = false, is_older_than_norm_call = false;
  std::optional<KnownNorm> known_norm;

  int fetches = 0;
  bool is_read_in_parts = false;  // So it is not fetched ahead.
  bool was_used = false;          // Since it was fetched.
  bool is_mapped = false, was_ever_written = false;
  bool is_metered = false;  // Whether the meter of the pass that made it counts it.

  // The adviser's.
  std::list<CellPtr>* queue = nullptr;
  std::list<CellPtr>::iterator place_in_queue;
  int64_t last_use = 0;

  void note_write() { was_ever_written = true, known_norm.reset(); }
  bool is_state() const { return key >= 0; }
  bool has_address_out() const { return place == Place::kExposed || place == Place::kLent; }
  // Null if the storage has died, or is dying on another thread.
  c10::intrusive_ptr<lazy::LazyStorage> storage() const {
    return c10::static_intrusive_pointer_cast<lazy::LazyStorage>(weak_storage.lock());
  }
};

// The cell of a storage that is in the pool, or null. These touch no bytes and take no lock.
inline CellPtr cell_of(const c10::Storage& storage) {
  const auto* lazy = lazy::LazyStorage::of(storage);
  return lazy ? std::static_pointer_cast<Cell>(lazy->contents()) : nullptr;
}
inline CellPtr cell_of(const at::TensorBase& tensor) { return cell_of(lazy::storage_of(tensor)); }

}  // namespace memkit::pool
