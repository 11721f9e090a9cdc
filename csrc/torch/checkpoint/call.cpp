#include "torch/checkpoint/call.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "torch/lazy/call.h"
#include "torch/modes.h"

namespace memkit::checkpoint {
namespace {

constexpr std::array<std::pair<at::Float32Backend, at::Float32Op>, 4> kPrecisions{{
    {at::Float32Backend::CUDA, at::Float32Op::MATMUL},
    {at::Float32Backend::CUDA, at::Float32Op::CONV},
    {at::Float32Backend::MKLDNN, at::Float32Op::MATMUL},
    {at::Float32Backend::MKLDNN, at::Float32Op::CONV},
}};

}  // namespace

at::Tensor Shape::over(c10::Storage storage) const {
  auto tensor = geometry.over(std::move(storage));
  tensor._set_conj(conj);
  tensor._set_neg(neg);
  return tensor;
}

at::Tensor Shape::hollow(c10::Device device) const {
  return over(c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device)));
}

bool is_dense(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kFlags({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  return lazy::is_ordinary(tensor.key_set() - kFlags) && !tensor.is_meta() && !lazy::LazyStorage::of(tensor);
}

Settings Settings::current(c10::Device device) {
  auto& context = at::globalContext();
  Settings settings{c10::GradMode::is_enabled(),
                    at::autocast::is_autocast_enabled(device.type()),
                    context.userEnabledMkldnn(),
                    context.userEnabledCuDNN(),
                    context.benchmarkCuDNN(),
                    context.deterministicCuDNN(),
                    context.deterministicAlgorithms(),
                    context.deterministicAlgorithmsWarnOnly(),
                    at::get_num_threads(),
                    c10::get_default_dtype_as_scalartype(),
                    at::autocast::get_autocast_dtype(device.type()),
                    {}};
  for (size_t i = 0; i < kPrecisions.size(); ++i)
    settings.precision[i] = context.float32Precision(kPrecisions[i].first, kPrecisions[i].second);
  return settings;
}

// Most are the whole process's, so only those that differ are written.
void Settings::apply(const Settings& now, c10::Device device) const {
  auto& context = at::globalContext();
  c10::GradMode::set_enabled(grad);
  at::autocast::set_autocast_enabled(device.type(), autocast);
  at::autocast::set_autocast_dtype(device.type(), autocast_dtype);
  if (mkldnn != now.mkldnn) context.setUserEnabledMkldnn(mkldnn);
  if (cudnn != now.cudnn) context.setUserEnabledCuDNN(cudnn);
  if (cudnn_benchmark != now.cudnn_benchmark) context.setBenchmarkCuDNN(cudnn_benchmark);
  if (cudnn_deterministic != now.cudnn_deterministic) context.setDeterministicCuDNN(cudnn_deterministic);
  if (deterministic != now.deterministic) context.setDeterministicAlgorithms(deterministic, warn_only);
  if (threads != now.threads) at::set_num_threads(threads);
  if (default_dtype != now.default_dtype) c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  for (size_t i = 0; i < kPrecisions.size(); ++i)
    if (precision[i] != now.precision[i])
      context.setFloat32Precision(kPrecisions[i].first, kPrecisions[i].second, precision[i]);
}

torch::jit::Stack Call::with(c10::ArrayRef<at::Tensor> tensors) const {
  torch::jit::Stack stack = arguments;
  for (auto& argument : stack)
    if (argument.isList()) argument = argument.toList().copy();
  for (size_t i = 0; i < operands.size(); ++i) {
    auto& argument = stack[operands[i].argument];
    if (operands[i].item) {
      argument.toList().set(*operands[i].item, tensors[i]);
    } else {
      argument = tensors[i];
    }
  }
  return stack;
}

std::vector<at::Tensor> Call::run(c10::ArrayRef<c10::Storage> storages, c10::Device device) const {
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < operands.size(); ++i) {
    tensors.push_back(operands[i].shape.over(storages[i]));
    if (operands[i].requires_grad) tensors.back().set_requires_grad(true);
  }
  auto stack = with(tensors);

  ModesGuard eager({});
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView.add(kTapeKey));
  const auto outer = Settings::current(device);
  settings.apply(outer, device);
  auto restore_settings = c10::make_scope_exit([&] { outer.apply(settings, device); });

  // An operator that takes no generator, such as fused dropout, can only be given its numbers through the default one.
  at::Tensor outer_state;
  if (generator && generator_argument) {
    stack[*generator_argument] = generator_before->clone();
  } else if (generator) {
    outer_state = generator->get_state();
    at::Generator(*generator).set_state(generator_before->get_state());
  }
  auto restore_generator = c10::make_scope_exit([&] {
    if (outer_state.defined()) at::Generator(*generator).set_state(outer_state);
  });

  // From the top, so that profilers and FLOP counters see the work.
  op.callBoxed(stack);
  std::vector<at::Tensor> results;
  for_each_tensor(stack, [&](const at::Tensor& result, size_t, std::optional<size_t>) { results.push_back(result); });
  return results;
}

}  // namespace memkit::checkpoint
