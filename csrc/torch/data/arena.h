// The shared memory that DataLoader workers write batches into.
//
// It is one sparse file in memory, with a region for each worker. A worker runs a block pool in its region and sends
// the places of a batch's tensors. The consumer maps the same slabs, lends the blocks out as storages, and posts each
// back to the worker's mailbox once nothing can see it any more.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

namespace memkit::data {

// Offsets are never used twice, and only touched pages cost memory.
inline constexpr int64_t kRegionBytes = int64_t{1} << 48;
inline constexpr int64_t kMailboxBytes = 64 << 10;

// At the start of each region. One writer and one reader, in different processes.
class Mailbox {
 public:
  bool post(int64_t offset) {
    if (posted_ - taken_ == std::size(offsets_)) return false;
    offsets_[posted_ % std::size(offsets_)] = offset;
    return ++posted_, true;
  }

  std::optional<int64_t> take() {
    if (taken_ == posted_) return std::nullopt;
    const int64_t offset = offsets_[taken_ % std::size(offsets_)];
    return ++taken_, offset;
  }

 private:
  std::atomic<uint64_t> posted_, taken_;
  int64_t offsets_[4096];
};
static_assert(sizeof(Mailbox) <= kMailboxBytes);

// What a worker sends for one batch, as a flat list of numbers:
//   the count of slabs that it has given up, then the offset of each;
//   the count of blocks, then for each: slab offset, slab size, offset, size;
//   to the end, for each tensor: block (-1 if it is empty), dtype, storage offset, dimensions, sizes, strides.
using Manifest = std::vector<int64_t>;

inline char* map_shared(int descriptor, int64_t offset, size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
  TORCH_CHECK_WITH(OutOfMemoryError, memory != MAP_FAILED, "cannot map ", size,
                   " bytes of shared memory for a batch: ", c10::utils::str_error(errno));
  return static_cast<char*>(memory);
}

}  // namespace memkit::data
