#include "core/file_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace memkit {
namespace {

// In an entry of /proc/self/pagemap. A page that has been written to in a private mapping is no longer the file's.
constexpr uint64_t kPresent = 1ull << 63, kOfFile = 1ull << 61;

bool is_files_own(uint64_t entry) { return (entry & kPresent) && (entry & kOfFile); }

}  // namespace

void shed_file_pages(const void* start, size_t nbytes) {
  const uintptr_t page = getpagesize(), address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) / page, last = (address + nbytes) / page;
  const int table = first < last ? open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC) : -1;
  if (table < 0) return;
  std::vector<uint64_t> entries(last - first);
  if (pread(table, entries.data(), entries.size() * sizeof(uint64_t), first * sizeof(uint64_t)) < 0) entries.clear();
  close(table);
  for (auto end = entries.begin(); end != entries.end();) {
    const auto begin = std::find_if(end, entries.end(), is_files_own);
    end = std::find_if_not(begin, entries.end(), is_files_own);
    madvise(reinterpret_cast<void*>((first + (begin - entries.begin())) * page), (end - begin) * page, MADV_DONTNEED);
  }
}

}  // namespace memkit
