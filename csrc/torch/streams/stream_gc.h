// Keeping memory alive until every stream that uses it is done with it.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

namespace memkit::streams {

struct Context;
class Pending;

// Marks a device or pinned tensor as used on `stream`, or else on the current one.
void record_stream(const at::Tensor& tensor, std::optional<c10::Stream> stream);

// Gives the tensor's memory back and makes every later read raise.
void free_storage(const at::Tensor& tensor);

// While it lives, every operator on this thread, and in the backward passes that it starts, records its inputs.
class StreamSafe {
 public:
  explicit StreamSafe(std::optional<size_t> max_pending);
  StreamSafe(const StreamSafe&) = delete;
  ~StreamSafe();

 private:
  Context* context_;
  std::shared_ptr<Pending> outer_pending_;
};

}  // namespace memkit::streams
