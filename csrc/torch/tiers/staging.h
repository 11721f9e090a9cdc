// Pinned memory that bytes pass through between an accelerator and a file. Only so much of it is in use at once.
#pragma once

#include <c10/core/Storage.h>

#include <deque>
#include <mutex>

#include "torch/tiers/transfer.h"

namespace memkit::tiers {

class Staging {
 public:
  // Waits for the oldest uses until at most `most` bytes would be in use. It is pageable if there is no other memory.
  c10::Storage take(size_t nbytes, size_t most);
  // So many of the bytes that were taken are in use until `use` has ended.
  void note_use(Transfer use, size_t nbytes);

 private:
  std::mutex mutex_;  // Its holder waits for nothing.
  std::deque<std::pair<Transfer, size_t>> uses_;
  size_t bytes_ = 0;
};

// Null if the pinned pool has reached its limit.
c10::Storage pinned_or_null(size_t nbytes);

}  // namespace memkit::tiers
