#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

#include "core/block_pool.h"

namespace memkit {

// Shared mappings, so that a fork copies no page: a locked page that was copied on write would leave the device
// reading the wrong one. Where the system allows it, each has a private twin of the same pages, which nothing touches
// until a forked child moves it into the shared mapping's place. Neither keeps a descriptor open.
class MappedMemory : public MemorySource {
 public:
  void* acquire(size_t size) override {
    // Anonymous first, which the kernel refuses if it is absurdly large. It would map a file of any size.
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || size > limit.rlim_cur) return memory;
    const int file = memfd_create("torch-memkit-pinned", MFD_CLOEXEC);
    if (file < 0) return memory;
    if (ftruncate(file, size) == 0 &&
        mmap(memory, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED) {
      void* twin = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
      std::lock_guard lock(mutex_);
      if (twin != MAP_FAILED) twins_[memory] = {twin, size};
    }
    close(file);
    return memory;
  }

  void release(void* memory, size_t size) noexcept override {
    std::lock_guard lock(mutex_);
    if (auto found = twins_.extract(memory)) munmap(found.mapped().pages, size);
    munmap(memory, size);
  }

  // In a forked child, whose writes then stay its own.
  void unshare() {
    if (!mutex_.try_lock()) return;
    for (auto [memory, twin] : std::exchange(twins_, {}))
      if (mprotect(twin.pages, twin.size, PROT_READ | PROT_WRITE) == 0)
        mremap(twin.pages, twin.size, twin.size, MREMAP_MAYMOVE | MREMAP_FIXED, memory);
    mutex_.unlock();
  }

 private:
  struct Twin {
    void* pages;
    size_t size;
  };

  std::mutex mutex_;
  std::map<void*, Twin> twins_;
};

// Locks pages so that a device can copy them while the host goes on.
class PageLock {
 public:
  virtual ~PageLock() = default;
  virtual bool lock(void* memory, size_t size) noexcept = 0;
  // Waits for the whole device.
  virtual void unlock(void* memory) noexcept = 0;
};

class LockedMemory : public MemorySource {
 public:
  LockedMemory(MemorySource& upstream, PageLock& pages) : upstream_(upstream), pages_(pages) {}

  void* acquire(size_t size) override {
    void* memory = upstream_.acquire(size);
    if (!memory || pages_.lock(memory, size)) return memory;
    upstream_.release(memory, size);
    return nullptr;
  }

  void release(void* memory, size_t size) noexcept override {
    pages_.unlock(memory);
    upstream_.release(memory, size);
  }

 private:
  MemorySource& upstream_;
  PageLock& pages_;
};

}  // namespace memkit
