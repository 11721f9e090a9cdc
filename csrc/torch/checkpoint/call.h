// One call of an operator, with its tensors taken out, that can be made again.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/geometry.h"

namespace memkit::checkpoint {

// The one key below autograd that has no kernels. There, autocast and composite operators have done their work, and
// unlike a dispatch mode it makes no operator choose other arithmetic.
inline constexpr auto kTapeKey = c10::DispatchKey::Fake;

// Everything about a dense tensor but its storage.
struct Shape {
  Geometry geometry;
  bool conj, neg;

  static Shape of(const at::Tensor& tensor) { return {Geometry::of(tensor), tensor.is_conj(), tensor.is_neg()}; }
  at::Tensor over(c10::Storage storage) const;
  // With no bytes behind it.
  at::Tensor hollow(c10::Device device) const;
};

// Whether a `Shape` and a storage are all there is to the tensor.
bool is_dense(const at::Tensor& tensor);

struct Operand {
  size_t argument;
  std::optional<size_t> item;  // In a list.
  Shape shape;
  bool requires_grad;  // Some kernels compute more, or choose another algorithm, if it is set.
  int value;
  int result = -1;  // The value that the call leaves in its storage, if it writes there.
};

// The switches that choose among kernels.
struct Settings {
  static Settings current(c10::Device device);
  void apply(const Settings& now, c10::Device device) const;
  bool operator==(const Settings&) const = default;

  bool grad, autocast, mkldnn, cudnn, cudnn_benchmark, cudnn_deterministic, deterministic, warn_only;
  int threads;
  c10::ScalarType default_dtype, autocast_dtype;
  std::array<at::Float32Precision, 4> precision;
};

struct Call {
  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;  // With None where an operand was.
  std::vector<Operand> operands;
  Settings settings;
  std::optional<size_t> generator_argument;
  std::optional<at::Generator> generator, generator_before;

  // The arguments with a tensor for each operand.
  torch::jit::Stack with(c10::ArrayRef<at::Tensor> tensors) const;
  // The tensors that it returns. No generator moves.
  std::vector<at::Tensor> run(c10::ArrayRef<c10::Storage> storages, c10::Device device) const;
};

// Calls `visit(tensor, argument, item)` for each defined tensor among `values`.
template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isTensor() && values[i].toTensor().defined()) visit(values[i].toTensor(), i, std::nullopt);
    if (!values[i].isList()) continue;
    const auto items = values[i].toListRef();
    for (size_t item = 0; item < items.size(); ++item) {
      if (items[item].isTensor() && items[item].toTensor().defined()) visit(items[item].toTensor(), i, item);
      if (items[item].isTensorList())
        for (const auto& inner : items[item].toListRef()) visit(inner.toTensor(), i, item);
    }
  }
}

}  // namespace memkit::checkpoint
