// What an account does with an operator that does not fit even with all else evicted, and has no exact tiles: it runs
// whole, on memory that lies outside the device's. On the CPU that is borrowed pages of a file, and for a GPU it is
// pinned memory.
//
// The kernel, the shapes and the alignment are plain torch's, and so the bits are too. An operand is lent from its home
// for as long as its lease lasts. A block that the kernel allocates gets a new home, and if it turns out to be a
// result, it becomes a cell that is absent. Unless a comment says otherwise, all of this needs a `pool::Lock`.
#pragma once

#include <map>

#include "core/borrowed_pages.h"
#include "torch/meter/host_watch.h"
#include "torch/pool/lease.h"

namespace memkit::pool {

// A smaller operand is always in the device's memory while its kernel runs, and so are the blocks of a kernel that has
// no larger operand.
inline constexpr size_t kSmallestOutside = 128 << 10;

// Before pinned memory that kernels have been given can be freed. The pinned pool knows only of copies.
void wait_for_kernels(c10::Stream stream) noexcept;

class Overflow {
 public:
  explicit Overflow(Account& account) : account_(account) {}

  // Work that needs more than this at once overflows. With 0, none does.
  void set_ceiling(int64_t nbytes) { ceiling_ = nbytes; }
  bool has_ceiling() const { return ceiling_ > 0; }
  // What one operator can have at once, beside what cannot move and what this thread has leased.
  int64_t room() const;
  // Whether so many bytes could be lent now.
  bool is_possible_for(size_t nbytes, size_t smallest = kSmallestOutside) const;
  // Whether `nbytes` more exceed that room.
  bool is_needed_for(size_t nbytes, size_t smallest = kSmallestOutside) const;

  // Null if the block fits, or if there is no memory outside either. The loan may end on any thread, under any lock.
  meter::Loan lend_block(size_t nbytes);
  // The home of a storage whose memory is such a block, if all that was written to the storage is in that home.
  std::optional<tiers::Stored> home_of(const c10::Storage& storage) const;
  // Lends the largest of the cells, until the rest fit.
  void lend_operands(const Lease::Items& items);

  // The operators that have overflowed since the last call, each with the bytes that it has had outside.
  std::map<std::string, int64_t> take_operators() { return std::exchange(operators_, {}); }
  // The same for those that have run in tiles instead, each with the bytes of its operands and results.
  std::map<std::string, int64_t> take_tiled_operators() { return std::exchange(tiled_operators_, {}); }
  void note_tiles(const std::string& name, size_t nbytes);

 private:
  struct Block;

  void note(size_t nbytes);

  Account& account_;
  int64_t ceiling_ = 0;
  std::unordered_map<const void*, std::weak_ptr<Block>> blocks_;
  std::map<std::string, int64_t> operators_, tiled_operators_;
};

}  // namespace memkit::pool
