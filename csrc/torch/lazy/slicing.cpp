// A split rule may be exact but for the bits of a NaN. So a recipe keeps track of the values that cannot hold one.
#include "torch/lazy/slicing.h"

#include <cmath>

namespace memkit::lazy {
namespace {

std::optional<double> number_in(const c10::IValue& argument) {
  if (argument.isDouble() || argument.isInt()) return argument.toScalar().toDouble();
  if (!argument.isTensor() || !argument.toTensor().defined() || argument.toTensor().dim() > 0) return std::nullopt;
  BareKernels bare;
  return argument.toTensor().is_complex() ? NAN : argument.toTensor().item<double>();
}

bool reads_finite_numbers(const Value& value) {
  const Step& step = *value.step;
  for (const auto& argument : step.call.arguments)
    if (!std::isfinite(number_in(argument).value_or(0))) return false;
  if (value.previous && value.previous->finite_as != step.target.dtype) return false;
  return c10::isFloatingType(step.target.dtype) && std::ranges::all_of(step.sources, [](const Source& source) {
           return c10::isFloatingType(source.geometry.dtype) && source.value->finite_as == source.geometry.dtype;
         });
}

bool may_divide_by_zero(const Step& step) {
  return step.call.op.operator_name().name.starts_with("aten::div") &&
         number_in(step.call.arguments[1]).value_or(0) == 0;
}

}  // namespace

void decide_slicing(Value& value, const Call& call) {
  Step& step = *value.step;
  const auto splits = step.call.random ? std::vector<split::Split>() : split::Split::of(call.op, call.arguments());
  const auto* split = splits.empty() ? nullptr : &splits[0];
  const bool reads_finite = reads_finite_numbers(value);
  const bool stays_finite = reads_finite && split && split->rounds_once && !may_divide_by_zero(step);
  if (split && split->is_flat() && value.device.is_cpu() && step.target.is_contiguous() &&
      std::ranges::all_of(step.sources, [](const Source& source) { return source.value->device.is_cpu(); }))
    step.sliceable = stays_finite || split->is_exact_anywhere();
  if (step.sliceable || !value.device.is_cpu()) step.call.settings.threads.reset();
  const bool sets_finite = call.kind == Kind::kDraw || call.kind == Kind::kFill || call.kind == Kind::kCopy;
  if (stays_finite || (reads_finite && sets_finite)) value.finite_as = step.target.dtype;
}

}  // namespace memkit::lazy
