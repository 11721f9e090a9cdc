// The deferred graph: all work that is put off, as immutable values and the steps that make them.
//
// A write makes a new value and leaves the old one to whoever read it, so a result depends only on what was true when
// its line ran, and a value that nothing refers to is never computed. Its users differ only in their leaves. A lazy
// tensor's recipe begins with files and constants, what follows a head with its logits (`pieces/matrix.h`), and a batch
// with the cells that it updates (`deferred/batch.h`). `evaluate.h` computes any part of any of them.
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
#include "torch/split/slices.h"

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

// Memory that holds a range of a value's bytes.
struct Window {
  // A tensor that lies so in the value. It must lie within the range.
  at::Tensor over(Geometry geometry) const {
    geometry.offset += origin / int64_t(geometry.itemsize());
    return geometry.over(bytes);
  }

  c10::Storage bytes{};
  int64_t origin = 0;  // Where in `bytes` the value's first byte would lie.
};

// The owner of memory in which values lie.
class Keeper {
 public:
  virtual ~Keeper() = default;
  // It keeps the range's alignment, up to `kWidestLoadBytes`.
  virtual Window window(Range range) = 0;
};

struct Source {
  Position position;
  ValuePtr value;  // Null if the step reads only the shape.
  Geometry geometry;
  bool is_written = false;  // Beside the target, as a fused optimizer's moments are. Only a batch has such steps.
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
  std::optional<Position> written{};  // The argument that is the target; otherwise the target is a result.
  size_t result = 0;
  bool overwrites = true;  // Whether the target's old contents go unread.
  bool sliceable = false;  // Whether any run of elements, computed alone, has the bits that it has in the whole.
  std::shared_ptr<const split::Slices> slices{};  // What such a run reads. With none, the same run of each source.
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
  std::shared_ptr<Keeper> keeper;         // It has the bytes. If there is a step, that runs there, over `previous`.
  size_t misalignment = 0;                // Of the memory that it is given, and of its place in the extent.

  std::optional<c10::ScalarType> finite_as;  // The type as which it is known to hold ordinary numbers only.
  size_t history = 0;                        // Steps along `previous`.
  size_t copied_bytes = 0;                   // Bytes of real tensors held for those steps.
  int evaluations = 0;
};

}  // namespace memkit::lazy
