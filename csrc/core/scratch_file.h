// Room on disk for bytes that have left memory. The files have no name, so they vanish when the process dies.
//
// An extent goes to the best fit among the free spans. Some free spans keep their blocks, because writing over blocks
// is quicker than taking new ones. The rest are holes, so that a file takes at most one and a half times what is live
// in it, and `kSpareBytes`. An extent that has died stays for as long as a forked child could read it. Such extents
// take the place of spare blocks, and if they are more than half of what is live, the file is that much larger.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/dirty_pages.h"
#include "core/forks.h"
#include "core/spans.h"

namespace memkit {

class ScratchExtent;

// All throw std::system_error, with the folder and the cause.
class ScratchFile : public std::enable_shared_from_this<ScratchFile> {
 public:
  static constexpr size_t kSpareBytes = 16 << 20;

  explicit ScratchFile(std::string folder);
  ScratchFile(const ScratchFile&) = delete;
  ~ScratchFile();

  // The disk's blocks are taken at once, so that a later write cannot find it full. If one has failed all the same,
  // the next call of this raises its error.
  std::shared_ptr<ScratchExtent> allocate(size_t size);
  // A forked child reads the extents that it has inherited, and needs a file of its own for new ones.
  bool is_inherited() const { return process_ != forks::process(); }
  // Whether it is memory itself, as on a tmpfs.
  bool is_in_memory() const;

 private:
  friend class ScratchExtent;

  [[noreturn]] void fail(const char* verb, int error) const;
  uintptr_t place(size_t size) const;
  void drop(Span span, uint64_t forks_before);
  void free_what_no_child_sees();
  size_t most_spare() const;
  void keep_spare_blocks(size_t most);

  const std::string folder_;
  const uint64_t process_ = forks::process();
  int descriptor_;
  std::atomic<int> error_of_write_ = 0;
  DirtyPages dirty_pages_;
  std::mutex mutex_;
  Spans free_, spare_;  // The spare ones are free, and still have their blocks.
  size_t used_ = 0, kept_for_children_ = 0, length_ = 0;
  int64_t extents_ = 0;                                                 // Those that are not free yet.
  std::map<std::pair<uint64_t, uint64_t>, std::vector<Span>> dropped_;  // By the forks (after, until] that saw them.
};

// Each byte is written once, and then only read, unless nothing else can see the extent. It gives its room back when it
// dies.
class ScratchExtent {
 public:
  ScratchExtent(std::shared_ptr<ScratchFile> file, int64_t offset, size_t size, uint64_t forks_before)
      : file_(std::move(file)), offset_(offset), size_(size), forks_before_(forks_before) {}
  ScratchExtent(const ScratchExtent&) = delete;
  ~ScratchExtent();

  // Bytes that the disk refuses are kept in memory, and are read from there. So this does not fail.
  void write(const void* from, size_t size, size_t start);
  bool keeps_bytes() const { return keeps_bytes_; }
  void read(void* into, size_t size, size_t start) const;
  // The page cache's own pages, at no copy, for `munmap` to give back. Unless they are `shared`, writes to them are
  // private. Bytes that are kept have to reach the disk first.
  void* map(bool shared = false);
  // In the place of a shared mapping. That takes no more of anything, so it does not fail.
  void map_privately_over(void* pages) const noexcept;
  bool may_be_seen_by_another_process() const { return forks_before_ != forks::count(); }

 private:
  // Returns the error, or 0.
  int try_to_write(const void* from, size_t size, size_t start) const;

  const std::shared_ptr<ScratchFile> file_;
  const int64_t offset_;
  const size_t size_;
  const uint64_t forks_before_;
  std::atomic<bool> keeps_bytes_ = false;
  mutable std::mutex mutex_;
  std::map<size_t, std::vector<char>> kept_;  // By where they start.
};

}  // namespace memkit
