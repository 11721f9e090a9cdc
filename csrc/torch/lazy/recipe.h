// A recipe says how to compute the bytes of a lazy storage.
//
// It is an immutable graph of values. A write makes a new value and leaves the old one to whoever read it, so a
// result depends only on what was true when its line ran, and a value that nothing refers to is never computed.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/scratch_file.h"
#include "core/stable_file.h"
#include "torch/geometry.h"
#include "torch/ops/bare_kernels.h"
#include "torch/ops/captured_call.h"

namespace memkit::lazy {

using ops::BareKernels;
using ops::copy_arguments;
using ops::is_ordinary;
using ops::kModeKey;
using ops::kTensorKey;
using ops::Position;
using ops::put;

struct Value;
using ValuePtr = std::shared_ptr<Value>;

struct Source {
  Position position;
  ValuePtr value;
  Geometry geometry;
};

// How a random fill can be drawn in parts.
struct Draw {
  int words_per_element = 0;  // Zero where the operator can only be drawn whole.
  bool with_vectors = false;
};

// One recorded operator.
struct Step {
  ops::CapturedCall call;  // Without the sources and the target.
  Geometry target;
  std::vector<Source> sources{};
  std::optional<size_t> written{};  // The argument that is the target; otherwise the target is a result.
  size_t result = 0;
  bool overwrites = true;  // Whether the target's old contents go unread.
  bool sliceable = false;  // Whether any run of elements, computed alone, has the bits that it has in the whole.
  Draw draw{};
};

struct Value {
  Value(size_t nbytes, c10::Device device);
  ~Value();

  const size_t nbytes;
  const c10::Device device;
  const uint64_t id;  // Larger than that of every value it refers to.
  ValuePtr previous;  // What the step leaves in place or updates. Null: uninitialized.
  std::optional<Step> step;
  std::shared_ptr<StableFile> file;  // Or else the value is a part of this file.
  int64_t file_offset = 0;
  std::shared_ptr<ScratchExtent> extent;  // Or else it is all of this.
  c10::Storage bytes;                     // On the host: a copy of a real tensor, or a cached result.
  size_t misalignment = 0;                // Of the memory that it is given, and of its place in the extent.

  std::optional<c10::ScalarType> finite_as;  // The type as which it is known to hold ordinary numbers only.
  size_t history = 0;                        // Steps along `previous`.
  size_t copied_bytes = 0;                   // Bytes of real tensors held for those steps.
  int evaluations = 0;
};

}  // namespace memkit::lazy
