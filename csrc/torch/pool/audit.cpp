#include "torch/pool/audit.h"

#include <c10/util/env.h>

namespace memkit::pool {

bool Audit::is_on() { return c10::utils::check_env("TORCH_MEMKIT_AUDIT").value_or(false); }

void Audit::check(int64_t block_bytes, const std::vector<c10::Storage>& memory) const {
  int64_t reported = 0, counted = block_bytes;
  for (const auto& [block, nbytes] : blocks_) reported += nbytes;
  // The allocator has not reported a mapping, or memory that is older than the account.
  for (const auto& storage : memory)
    if (const auto found = blocks_.find(block_of(storage)); found != blocks_.end()) counted += found->second;
  TORCH_CHECK(counted == reported, "the pool counts ", counted, " bytes, and the allocator has given it ", reported,
              " that are still in use.");
}

const void* block_of(const c10::Storage& storage) {
  const auto address = reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
  // A cell's memory may start a little past its block, to keep the alignment that the bytes had.
  return reinterpret_cast<const void*>(address - address % 64);
}

}  // namespace memkit::pool
