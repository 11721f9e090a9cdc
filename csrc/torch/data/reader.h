// The consumer's side of the arena.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>

#include "torch/data/arena.h"

namespace memkit::data {

class Returns;

class Reader {
 public:
  Reader(int workers, bool pinned);
  Reader(const Reader&) = delete;
  // Only once the workers have stopped. Batches that are still alive stay valid.
  ~Reader();

  int descriptor() const { return descriptor_; }
  std::vector<at::Tensor> receive(const Manifest& manifest);

 private:
  struct Slab {
    c10::Storage mapping;
    bool lock_tried = false;
  };

  c10::Storage receive_block(const int64_t* fields);

  const int descriptor_;
  const bool pinned_;
  std::shared_ptr<Returns> returns_;
  std::map<int64_t, Slab> slabs_;
};

}  // namespace memkit::data
