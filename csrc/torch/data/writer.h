// A worker's side of the arena.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/block_pool.h"
#include "torch/data/arena.h"

namespace memkit::data {

// Lives as long as its process, because its tensors may.
class Writer final : MemorySource, FenceSource {
 public:
  Writer(int descriptor, int worker);

  // A contiguous tensor in the arena. If it is sent while nothing else refers to it, it is not copied.
  at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype);

  // Each tensor must be the only reference that the batch has left to it.
  Manifest send(const std::vector<at::Tensor>& tensors);

 private:
  struct Slab {
    int64_t offset;
    size_t size;
  };

  void* acquire(size_t size) override;
  void release(void* memory, size_t size) noexcept override;
  std::unique_ptr<Fence> place(StreamId) noexcept override { return nullptr; }

  char* allocate(size_t size);
  char* block_for(const c10::Storage& storage, size_t begin, size_t end, size_t references);
  void take_returns();

  const int descriptor_;
  Mailbox& mailbox_;
  int64_t next_offset_;
  int64_t largest_batch_ = 0;
  std::map<char*, Slab> slabs_;
  std::map<int64_t, char*> lent_;  // By offset.
  std::vector<int64_t> given_up_;
  BlockPool pool_{*this, *this};
};

}  // namespace memkit::data
