// Pages of a scratch file that serve as memory, of which only a few are in the process at any one time.
//
// The mapping is shared, so a page that leaves the process keeps its contents in the page cache, and the system can
// write it out from there. One thread hands all such pages back whenever they have become too many.
#pragma once

#include <atomic>

#include "core/scratch_file.h"

namespace memkit {

class BorrowedPages {
 public:
  // A kernel touches pages faster than the thread can notice, so the process may have about twice as many.
  static constexpr size_t kMostResident = 32 << 20;

  // Throws std::system_error.
  BorrowedPages(std::shared_ptr<ScratchExtent> extent, size_t size);
  BorrowedPages(const BorrowedPages&) = delete;
  ~BorrowedPages();

  char* data() const { return data_; }
  // From then on they are ordinary memory at the same address: pages stay, and writes no longer reach the file.
  void make_private();
  bool is_private() const { return is_private_; }
  // Of those that are not private.
  static size_t count();

  // A fork makes all of them private, since neither process may see the other's writes.
  static void before_fork();
  static void after_fork(bool in_child);

 private:
  static void shed_while_any_is_shared();
  void remap_as_private();

  const std::shared_ptr<ScratchExtent> extent_;
  const size_t size_;
  char* const data_;
  std::atomic<bool> is_private_ = false;
};

}  // namespace memkit
