#include "core/borrowed_pages.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <unordered_set>

namespace memkit {
namespace {

constexpr std::chrono::microseconds kBetweenLooks(500);

// Never destroyed: tensors die after static destructors have run. The lock's holders wait for nothing else.
struct Shared {
  std::mutex lock;
  std::unordered_set<BorrowedPages*> all;
  bool has_thread = false;
}& shared = *new Shared;

// The process's resident pages of files, in bytes. Negative if the system does not tell.
int64_t resident_file_bytes(int statm) {
  char text[128] = {};
  long pages = -1;
  if (pread(statm, text, sizeof(text) - 1, 0) > 0) std::sscanf(text, "%*s %*s %ld", &pages);
  return pages * getpagesize();
}

// From Linux 6.12 on, such a thread runs as soon as it wakes, though kernels keep all cores busy. It takes no rights.
void ask_for_short_time_slices() {
  struct {
    uint32_t size = 48, policy = SCHED_OTHER;
    uint64_t flags = 0;
    int32_t nice = getpriority(PRIO_PROCESS, 0);
    uint32_t priority = 0;
    uint64_t nanoseconds = 100'000, deadline = 0, period = 0;
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

BorrowedPages::BorrowedPages(std::shared_ptr<ScratchExtent> extent, size_t size)
    : extent_(std::move(extent)), size_(size), data_(static_cast<char*>(extent_->map(/*shared=*/true))) {
  // Where the file system has large pages, a fault then brings in 512 times as much.
  madvise(data_, size_, MADV_HUGEPAGE);
  std::lock_guard lock(shared.lock);
  if (!shared.has_thread) std::thread(&shed_while_any_is_shared).detach();
  shared.has_thread = true;
  shared.all.insert(this);
}

BorrowedPages::~BorrowedPages() {
  if (std::lock_guard lock(shared.lock); true) shared.all.erase(this);
  munmap(data_, size_);
}

void BorrowedPages::shed_while_any_is_shared() {
  ask_for_short_time_slices();
  const int statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  for (int64_t others = 0;; std::this_thread::sleep_for(kBetweenLooks)) {
    const int64_t now = resident_file_bytes(statm);
    std::lock_guard lock(shared.lock);
    if (!(shared.has_thread = !shared.all.empty())) break;
    others = std::min(others, now);
    if (now >= 0 && now - others < int64_t(kMostResident)) continue;
    for (const auto* pages : shared.all) madvise(pages->data_, pages->size_, MADV_DONTNEED);
    others = resident_file_bytes(statm);
  }
  close(statm);
}

void BorrowedPages::remap_as_private() {
  extent_->map_privately_over(data_);
  is_private_ = true;
}

void BorrowedPages::make_private() {
  if (std::lock_guard lock(shared.lock); shared.all.erase(this)) remap_as_private();
}

size_t BorrowedPages::count() { return std::lock_guard(shared.lock), shared.all.size(); }

void BorrowedPages::before_fork() {
  shared.lock.lock();
  for (auto* pages : shared.all) pages->remap_as_private();
  shared.all.clear();
}

void BorrowedPages::after_fork(bool in_child) {
  shared.has_thread &= !in_child;
  shared.lock.unlock();
}

}  // namespace memkit
