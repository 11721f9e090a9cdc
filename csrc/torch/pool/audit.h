// A second book of an account's memory, kept from the allocator's reports alone, to check the first one against.
//
// Audits are for finding faults in the pool: they take time in proportion to all resident cells, after each operator.
// TORCH_MEMKIT_AUDIT=1 turns them on for the accounts that are made afterwards. The methods need `locks::watchers`.
#pragma once

#include <c10/core/Storage.h>

#include <unordered_map>
#include <vector>

#include "core/thread_flag.h"

namespace memkit::pool {

class Audit {
 public:
  // While it is set, what this thread allocates is memory for a cell.
  using AllocatingCell = ThreadFlag<struct AllocatingCellName>;

  static bool is_on();

  void allocated(const void* block, size_t nbytes, bool is_charged);
  // Also for a block that lives on outside the account's resident cells, as when a storage has been given it.
  void freed(const void* block) { blocks_.erase(block); }
  // Raises unless each block that was allocated for the account, and still lives, is in `block_bytes` or in `memory`.
  void check(int64_t block_bytes, const std::vector<c10::Storage>& memory) const;

 private:
  std::unordered_map<const void*, size_t> blocks_;
};

// The address by which the allocator has reported the storage's memory.
const void* block_of(const c10::Storage& storage);

}  // namespace memkit::pool
