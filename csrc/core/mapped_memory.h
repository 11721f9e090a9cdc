#pragma once

#include <sys/mman.h>

#include "core/block_pool.h"

namespace memkit {

// Shared mappings, so that a fork copies no page: a locked page that was copied on write would leave the device
// reading the wrong one.
class MappedMemory : public MemorySource {
 public:
  void* acquire(size_t size) override {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? nullptr : memory;
  }

  void release(void* memory, size_t size) noexcept override { munmap(memory, size); }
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
