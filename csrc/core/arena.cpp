#include "core/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace memkit {
namespace {

constexpr size_t kSmallestMapping = 256 << 20;
// Under a limit that is far above the need, so much may lie idle: a share of the most that was ever used, and a little.
constexpr size_t kIdleShare = 8, kIdleBytes = 16 << 20;
constexpr int kMostPlacesTried = 16;

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

std::optional<uintptr_t> Arena::place(size_t size) {
  if (const auto warm = warm_.best_fit(size)) return warm->begin;
  // Over the largest warm span that has enough free pages around it.
  int tried = 0;
  for (auto warm = warm_.by_size.rbegin(); warm != warm_.by_size.rend() && tried++ < kMostPlacesTried; ++warm)
    if (const Span room = free_.around(warm->second); room.end - room.begin >= size)
      return std::min(warm->second, room.end - size);
  if (const auto cold = free_.best_fit(size)) return cold->begin;
  const size_t length = std::max(size, kSmallestMapping);
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return std::nullopt;
  const auto begin = reinterpret_cast<uintptr_t>(pages);
  free_.add({begin, begin + length});
  return begin;
}

void* Arena::allocate(size_t size) {
  const size_t page = getpagesize();
  if (size > SIZE_MAX / 2) return nullptr;
  size = (size + page - 1) / page * page;
  const auto begin = place(size);
  if (!begin) return nullptr;
  free_.remove({*begin, *begin + size});
  warm_.remove({*begin, *begin + size});
  blocks_[pointer(*begin)] = size;
  most_used_ = std::max(most_used_, used_ += size);
  trim();
  return pointer(*begin);
}

void Arena::free(void* block) noexcept {
  const auto found = blocks_.extract(block);
  const auto begin = reinterpret_cast<uintptr_t>(block);
  free_.add({begin, begin + found.mapped()});
  warm_.add({begin, begin + found.mapped()});
  used_ -= found.mapped();
  trim();
}

void Arena::set_limit(size_t limit) noexcept {
  limit_ = limit;
  trim();
  if (limit > 0) return;
  // The address space goes too.
  for (const auto& [begin, end] : free_.ends) munmap(pointer(begin), end - begin);
  free_ = {};
  most_used_ = used_;
}

// The smallest spans go first, since they fit the fewest blocks.
void Arena::trim() noexcept {
  const size_t page = getpagesize(), limit = std::min(limit_, most_used_ + most_used_ / kIdleShare + kIdleBytes);
  while (warm_.total > 0 && resident_bytes() > limit) {
    const auto [size, begin] = *warm_.by_size.begin();
    const size_t length = std::min(size, (resident_bytes() - limit + page - 1) / page * page);
    madvise(pointer(begin + size - length), length, MADV_DONTNEED);
    warm_.remove({begin + size - length, begin + size});
  }
}

}  // namespace memkit
