// The lock of the pool, and the events that cannot wait for it.
//
// Storages die, and leases on addresses end, on any thread and under any lock. Such an event is handled at once if the
// pool is free, and otherwise as soon as a thread enters or leaves the pool.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

// Holds `locks::residency`, and marks this thread as being at work in the pool.
class Lock {
 public:
  Lock();
  Lock(const Lock&) = delete;
  ~Lock();

  static bool is_held_by_this_thread();
};

void report_death(CellPtr cell) noexcept;
void report_end_of_address_leases(CellPtr cell) noexcept;

}  // namespace memkit::pool
