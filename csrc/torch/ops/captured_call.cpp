#include "torch/ops/captured_call.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "torch/compat.h"
#include "torch/ops/draws.h"

namespace memkit::ops {
namespace {

constexpr std::array<std::pair<at::Float32Backend, at::Float32Op>, 4> kPrecisions{{
    {at::Float32Backend::CUDA, at::Float32Op::MATMUL},
    {at::Float32Backend::CUDA, at::Float32Op::CONV},
    {at::Float32Backend::MKLDNN, at::Float32Op::MATMUL},
    {at::Float32Backend::MKLDNN, at::Float32Op::CONV},
}};

int usable_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

// Of what other threads feel, only that which `changing` has, and which differs, is written.
void apply(const Settings& wanted, const Settings& now, const Settings& changing) {
  c10::GradMode::set_enabled(wanted.grad);
  at::autocast::set_autocast_enabled(wanted.device, wanted.autocast);
  at::autocast::set_autocast_dtype(wanted.device, wanted.autocast_dtype);
  std::fesetenv(&wanted.floating_point);
  if (changing.threads && wanted.threads != now.threads) at::set_num_threads(*wanted.threads);
  if (changing.backends) wanted.backends->apply(*now.backends);
}

// Where a call runs: on its `device` argument if it has one, or else with its first tensor that is not on the CPU.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  for (const auto& argument : arguments)
    if (argument.isDevice()) return argument.toDevice();
  c10::Device device = c10::kCPU;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position) {
    if (device.is_cpu()) device = tensor.device();
  });
  return device.is_meta() ? c10::kCPU : device;
}

// Gives `generator` the state of `other`, and returns its former state in the same form. On an accelerator, `set_state`
// would also make cuDNN's RNNs seed their dropout again.
at::Generator exchange_state(at::Generator generator, const at::Generator& other) {
  const bool by_reference = generator.device().is_cuda();
  auto former = by_reference ? generator.graphsafe_get_state() : generator.clone();
  by_reference ? generator.graphsafe_set_state(other) : generator.set_state(other.get_state());
  return former;
}

}  // namespace

BackendSettings BackendSettings::current() {
  auto& context = at::globalContext();
  BackendSettings settings{context.userEnabledMkldnn(),
                           context.userEnabledCuDNN(),
                           context.benchmarkCuDNN(),
                           context.deterministicCuDNN(),
                           context.deterministicAlgorithms(),
                           context.deterministicAlgorithmsWarnOnly(),
                           c10::get_default_dtype_as_scalartype(),
                           {},
                           context.blasPreferredBackend(),
                           context.linalgPreferredBackend(),
                           context.allowFP16ReductionCuBLAS(),
                           context.allowBF16ReductionCuBLAS(),
                           context.allowFP16AccumulationCuBLAS(),
                           context.allowFP16ReductionCPU()};
  for (size_t i = 0; i < kPrecisions.size(); ++i)
    settings.precision[i] = context.float32Precision(kPrecisions[i].first, kPrecisions[i].second);
  return settings;
}

std::string BackendSettings::as_text() const {
  auto text =
      c10::str(mkldnn, cudnn, cudnn_benchmark, cudnn_deterministic, deterministic, warn_only, half_accumulation,
               half_reduction_on_cpu, default_dtype, blas, linalg, int(half_reduction), int(bfloat16_reduction));
  for (auto each : precision) text += c10::str(",", int(each));
  return text;
}

void BackendSettings::apply(const BackendSettings& now) const {
  auto& context = at::globalContext();
  if (mkldnn != now.mkldnn) context.setUserEnabledMkldnn(mkldnn);
  if (cudnn != now.cudnn) context.setUserEnabledCuDNN(cudnn);
  if (cudnn_benchmark != now.cudnn_benchmark) context.setBenchmarkCuDNN(cudnn_benchmark);
  if (cudnn_deterministic != now.cudnn_deterministic) context.setDeterministicCuDNN(cudnn_deterministic);
  if (deterministic != now.deterministic) context.setDeterministicAlgorithms(deterministic, warn_only);
  if (default_dtype != now.default_dtype) c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  for (size_t i = 0; i < kPrecisions.size(); ++i)
    if (precision[i] != now.precision[i])
      context.setFloat32Precision(kPrecisions[i].first, kPrecisions[i].second, precision[i]);
  auto set_reduction = [&](auto set, at::CuBLASReductionOption option) {
    (context.*set)(option == at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
                   option != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK);
  };
  if (blas != now.blas) context.setBlasPreferredBackend(blas);
  if (linalg != now.linalg) context.setLinalgPreferredBackend(linalg);
  if (half_reduction != now.half_reduction) set_reduction(&at::Context::setAllowFP16ReductionCuBLAS, half_reduction);
  if (bfloat16_reduction != now.bfloat16_reduction)
    set_reduction(&at::Context::setAllowBF16ReductionCuBLAS, bfloat16_reduction);
  if (half_accumulation != now.half_accumulation) context.setAllowFP16AccumulationCuBLAS(half_accumulation);
  if (half_reduction_on_cpu != now.half_reduction_on_cpu) context.setAllowFP16ReductionCPU(half_reduction_on_cpu);
}

Settings Settings::current(c10::DeviceType device) {
  Settings settings{device,
                    c10::GradMode::is_enabled(),
                    at::autocast::is_autocast_enabled(device),
                    at::autocast::get_autocast_dtype(device),
                    {},
                    usable_threads(),
                    BackendSettings::current()};
  std::fegetenv(&settings.floating_point);
  return settings;
}

bool Settings::has_these_threads() const { return !threads || *threads == usable_threads(); }

SettingsGuard::SettingsGuard(const Settings& settings) : inner_(settings), outer_(Settings::current(settings.device)) {
  apply(inner_, outer_, inner_);
}

SettingsGuard::~SettingsGuard() { apply(outer_, inner_, inner_); }

CapturedCall::CapturedCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType device)
    : op(op), arguments(copy_arguments(arguments)), settings(Settings::current(device)) {}

void CapturedCall::capture_generator(std::optional<size_t> argument) {
  const bool given = argument && arguments[*argument].isGenerator();
  const auto generator =
      given ? arguments[*argument].toGenerator() : at::globalContext().defaultGenerator(device_of(arguments));
  random = {argument, generator, generator.clone()};
}

bool CapturedCall::draw_first(const Intercepted& call) {
  int count = 0;
  auto draw = [&](const Intercepted& inner, c10::IValue& generator) {
    std::lock_guard lock(random->generator.mutex());
    if (count++ == 0) random->before = random->generator.clone();
    auto own = random->generator.clone();
    generator = own;
    inner.run();
    random->generator.set_state(own.get_state());
  };
  Draws(draw).intercept(call);
  random->draws_inside = !random->argument;
  return count <= 1;
}

void CapturedCall::run(Arguments& stack) const {
  SettingsGuard as_they_were(settings);
  compat::WithoutWarnings seen_the_first_time;
  // An operator that takes no generator, such as fused dropout, can only be given its numbers through the default one.
  at::Generator outer_state, own = random ? random->before.clone() : at::Generator();
  if (random && random->argument) {
    stack[*random->argument] = own;
  } else if (random && random->draws_inside) {
    auto draw = [&](const Intercepted& inner, c10::IValue& generator) {
      generator = random->before.clone(), inner.run();
    };
    Draws draws(draw);
    InterceptGuard guard(&draws);
    return op.callBoxed(stack);
  } else if (random) {
    outer_state = exchange_state(random->generator, own);
  }
  auto restore_generator = c10::make_scope_exit([&] {
    if (outer_state.defined()) exchange_state(random->generator, outer_state);
  });
  // From the top, so that profilers and FLOP counters see the work.
  op.callBoxed(stack);
  TORCH_CHECK(!random || !random->last_offset || own.get_offset() == *random->last_offset, "memkit cannot run ",
              op.operator_name(),
              " again with the same random numbers: another thread drew from the GPU's generator "
              "at the same moment. Give that thread a generator of its own.");
}

}  // namespace memkit::ops
