// A lease keeps cells resident, at one address, for as long as it lives. Each operator has one for its operands.
//
// Leases on addresses that have left the dispatcher, for an array or a save, are in `addresses.h`.
#pragma once

#include <c10/util/SmallVector.h>

#include "torch/pool/lock.h"

namespace memkit::pool {

class Lease {
 public:
  struct Item {
    CellPtr cell;  // An item with none is skipped, so that plain tensors need no case of their own.
    bool writes = false;
    size_t used_bytes = SIZE_MAX;  // If only a part of the cell is used, its size.
  };
  using Items = c10::SmallVector<Item, 4>;

  // Brings the cells up to date, makes room for them and fetches them. It takes the pool's lock itself.
  explicit Lease(const Items& items);
  // The same for a caller that has the lock, and lets other threads have it while large cells are being read.
  Lease(const Items& items, std::optional<Lock>& lock);
  // The same, but the cell is never lent for want of room.
  static Lease on_device(const CellPtr& cell);
  // Only keeps the cells from being evicted, and makes room for them. The caller brings each one in.
  static Lease without_fetching(const std::vector<CellPtr>& cells);
  Lease(const Lease&) = delete;
  ~Lease();

  // Takes no lock.
  static bool is_held_by_this_thread(const Cell& cell);
  // Of the account's cells that this thread has leased. It needs the lock.
  static int64_t resident_bytes_of_this_thread(const Account& account);
  // The size of the largest cell that this thread has leased, wherever it lies. It needs the lock.
  static size_t largest_of_this_thread();

 private:
  enum Fetching { kNone, kToDevice, kWhereThereIsRoom, kOnlyStarted };

  Lease(const Items& items, Fetching fetching);
  void end() noexcept;

  Items items_;
  const Lease* outer_;  // The lease that this thread took before.
};

}  // namespace memkit::pool
