// A recipe says how to compute the bytes of a lazy storage.
//
// It is an immutable graph of values. A write makes a new value and leaves the old one to whoever read it, so a
// result depends only on what was true when its line ran, and a value that nothing refers to is never computed.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <cfenv>
#include <memory>
#include <optional>
#include <vector>

#include "core/stable_file.h"
#include "torch/geometry.h"

namespace memkit::lazy {

using Arguments = std::vector<c10::IValue>;

// Where a tensor stands among an operator's arguments.
struct Position {
  size_t argument;
  std::optional<size_t> item;  // Within a list.
};

// Lists are shared between copies of an IValue, so `put` needs arguments that came from `copy_arguments`.
Arguments copy_arguments(c10::ArrayRef<c10::IValue> arguments);
void put(Arguments& arguments, Position position, at::Tensor tensor);

struct Value;
using ValuePtr = std::shared_ptr<Value>;

struct Source {
  Position position;
  ValuePtr value;
  Geometry geometry;
};

struct Draw {
  size_t argument;
  at::Generator generator;    // A private copy, from just before the operator.
  int words_per_element = 0;  // Zero where the operator can only be drawn whole.
  bool with_vectors = false;
};

// One recorded operator.
struct Step {
  c10::OperatorHandle op;
  Arguments arguments;  // Without the sources and the target.
  std::vector<Source> sources;
  Geometry target;
  std::optional<size_t> written;  // The argument that is the target; otherwise the target is a result.
  size_t result = 0;
  bool overwrites = true;  // Whether the target's old contents go unread.
  bool sliceable = false;  // Whether any run of elements, computed alone, has the bits that it has in the whole.
  std::optional<Draw> draw;
  int threads = 1;  // The split between threads decides which elements get vector code, and the order of sums.
  std::fenv_t floating_point{};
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
  c10::Storage bytes;  // A copy of a real tensor, or a cached result.

  std::optional<c10::ScalarType> finite_as;  // The type as which it is known to hold ordinary numbers only.
  size_t history = 0;                        // Steps along `previous`.
  size_t copied_bytes = 0;                   // Bytes of real tensors held for those steps.
  int evaluations = 0;
};

// Runs the bare kernels, whatever the thread has turned on: autograd, autocast, inference mode, dispatch modes or
// our own contexts.
class BareKernels {
 public:
  BareKernels();

 private:
  c10::InferenceMode ordinary_tensors_{false};
  c10::AutoGradMode no_grad_{false};
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace memkit::lazy
