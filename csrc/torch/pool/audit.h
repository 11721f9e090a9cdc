// A second book of an account's memory, kept from the allocator's reports alone, to check the first one against.
//
// Audits are for finding faults in the pool: they take time in proportion to all resident cells, after each operator.
// TORCH_MEMKIT_AUDIT=1 turns them on for the accounts that are made afterwards. The methods need `locks::watchers`.
#pragma once

#include <c10/core/Storage.h>

#include <unordered_map>
#include <vector>

namespace memkit::pool {

class Audit {
 public:
  static bool is_on();

  // For a block that a kernel has allocated under the account's scope, or the account itself for a cell.
  void allocated(const void* block, size_t nbytes) { blocks_[block] = nbytes; }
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
