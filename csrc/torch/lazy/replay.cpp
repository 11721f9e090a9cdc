#include "torch/lazy/replay.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <future>

#include "torch/lazy/draws.h"

namespace memkit::lazy {
namespace {

std::pair<int64_t, int64_t> elements_in(const Geometry& geometry, Range bytes) {
  const size_t size = geometry.itemsize();
  return {bytes.begin / size - geometry.offset, (bytes.end + size - 1) / size - geometry.offset};
}

Geometry matching_part(const Step& step, const Geometry& geometry, Range part) {
  if (part == step.target.footprint() || geometry.sizes.empty()) return geometry;
  auto [first, last] = elements_in(step.target, part);
  return geometry.elements(first, last);
}

// The user saw these warnings when the step was recorded.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void call(const Step& step, Arguments& stack) {
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  step.op.callBoxed(stack);
}

// On a thread of its own, because this one may be inside a parallel region, or in a forked child where its OpenMP
// team is gone.
void call_with_recorded_threads(const Step& step, Arguments& stack) {
  std::async(std::launch::async, [&] {
    BareKernels bare;
    std::fesetenv(&step.floating_point);
    auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
    at::set_num_threads(step.threads);
    call(step, stack);
  }).get();
}

}  // namespace

Range part_to_compute(const Step& step, Range needed) {
  Range whole = step.target.footprint(), part = whole.intersect(needed);
  if (part.empty()) return {};
  if (!step.sliceable) return whole;
  auto [first, last] = elements_in(step.target, part);
  return step.target.elements(first, last).footprint();
}

Geometry part_to_read(const Step& step, const Source& source, Range part) {
  return matching_part(step, source.geometry, part);
}

void replay(const Step& step, Range part, const c10::Storage& target,
            c10::function_ref<c10::Storage(const Value&)> buffer_of) {
  std::fenv_t outer;
  std::fegetenv(&outer);
  auto restore = c10::make_scope_exit([&] { std::fesetenv(&outer); });
  std::fesetenv(&step.floating_point);

  if (step.draw && step.sliceable) {
    auto [first, last] = elements_in(step.target, part);
    return draw_elements(step, target, first, last);
  }
  auto output = matching_part(step, step.target, part).over(target);
  auto stack = copy_arguments(step.arguments);
  for (const auto& source : step.sources)
    put(stack, source.position, part_to_read(step, source, part).over(buffer_of(*source.value)));
  if (step.written) stack[*step.written] = output;
  if (step.draw) stack[step.draw->argument] = step.draw->generator.clone();

  bool same_threads = step.threads == (at::in_parallel_region() ? 1 : at::get_num_threads());
  if (same_threads || step.sliceable || !output.is_cpu()) {
    call(step, stack);
  } else {
    call_with_recorded_threads(step, stack);
  }
  if (!step.written) output.copy_(stack[step.result].toTensor());
}

}  // namespace memkit::lazy
