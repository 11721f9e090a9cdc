// Large CPU blocks, from pages that are reused while they are warm and given back when they would be too many.
//
// The C library's heap undoes a budget: freed blocks stay resident in holes that later ones do not fit. Mapping each
// block afresh holds the budget, but spends more time on page faults than on arithmetic. Here a block goes to the
// best fit among the free pages that are still resident. Only if there is none does it take new pages, and then as many
// free ones are given back as the limit asks. So a tensor that lives on holds its own pages and no others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>

#include "core/spans.h"

namespace memkit {

// Not safe under threads.
class Arena {
 public:
  // Null if the system has no more.
  void* allocate(size_t size);
  bool owns(void* block) const { return blocks_.contains(block); }
  void free(void* block) noexcept;
  // Free pages stay resident only while all of its pages take at most this.
  void set_limit(size_t limit) noexcept;

  size_t used_bytes() const { return used_; }
  size_t resident_bytes() const { return used_ + warm_.total; }

 private:
  std::optional<uintptr_t> place(size_t size);
  void trim() noexcept;

  Spans free_, warm_;  // The warm ones are free, and resident.
  std::unordered_map<void*, size_t> blocks_;
  size_t used_ = 0, most_used_ = 0, limit_ = 0;
};

}  // namespace memkit
