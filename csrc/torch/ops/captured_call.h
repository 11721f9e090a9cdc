// A call of an operator that can be made again, with the same bits.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <cfenv>

#include "torch/ops/arguments.h"
#include "torch/ops/below_autograd.h"

namespace memkit::ops {

// The switches that choose among kernels for the whole process.
struct BackendSettings {
  static BackendSettings current();
  void apply(const BackendSettings& now) const;
  bool operator==(const BackendSettings&) const = default;
  std::string as_text() const;

  bool mkldnn, cudnn, cudnn_benchmark, cudnn_deterministic, deterministic, warn_only;
  c10::ScalarType default_dtype;
  std::array<at::Float32Precision, 4> precision;
  at::BlasBackend blas;
  at::LinalgBackend linalg;
  at::CuBLASReductionOption half_reduction, bfloat16_reduction;
  bool half_accumulation, half_reduction_on_cpu;
};

// All but its arguments that decides an operator's bits.
struct Settings {
  static Settings current(c10::DeviceType device);
  // Whether the operator could run on this thread as it is, and split its work as it did.
  bool has_these_threads() const;

  c10::DeviceType device;
  bool grad, autocast;
  c10::ScalarType autocast_dtype;
  std::fenv_t floating_point;
  // These two are felt by other threads, so they are left out for an operator that does not depend on them.
  std::optional<int> threads;  // The split decides which elements get vector code, and the order of sums.
  std::optional<BackendSettings> backends;
};

class SettingsGuard {
 public:
  explicit SettingsGuard(const Settings& settings);
  SettingsGuard(const SettingsGuard&) = delete;
  ~SettingsGuard();

 private:
  const Settings& inner_;
  const Settings outer_;
};

struct RandomState {
  std::optional<size_t> argument;         // Where the operator takes its generator, if it takes one.
  at::Generator generator;                // The one that it drew from.
  at::Generator before;                   // A private copy of that, from just before the call.
  bool draws_inside = false;              // Through another operator, which can be handed the copy.
  std::optional<uint64_t> last_offset{};  // Of a CUDA generator, just after the call.
};

struct CapturedCall {
  // With the call's tensors still in it. Whoever keeps the call replaces those that it should not hold.
  CapturedCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType device);

  // For a random operator, before it runs.
  void capture_generator(std::optional<size_t> argument);
  // Runs a random ATen operator on the CPU for the first time, so that no other thread draws between the copy of the
  // generator and its own draws. False if it drew more than once, and so cannot be made again.
  bool draw_first(const Intercepted& call);
  // After the first run on CUDA. `run` then raises if another thread has drawn in the middle of either run.
  void note_end_of_draws() { random->last_offset = random->generator.get_offset(); }
  // Takes a copy of `arguments` with the tensors put back, and leaves the results in it. No generator moves.
  void run(Arguments& stack) const;

  c10::OperatorHandle op;
  Arguments arguments;
  Settings settings;
  std::optional<RandomState> random;
};

}  // namespace memkit::ops
