// Torch computes the body of a tensor with vector code and its tail with scalar code, and a slice has another tail.
// The two agree only on operations that are rounded once, and then not on the bits of a NaN.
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

bool is_rounded_once(const Step& step) {
  auto alpha = step.call.op.schema().argumentIndexWithName("alpha");
  if (alpha && number_in(step.call.arguments[*alpha]) != 1) return false;
  return !step.call.op.operator_name().name.starts_with("aten::div") ||
         number_in(step.call.arguments[1]).value_or(0) != 0;
}

}  // namespace

void decide_slicing(Value& value, Kind kind) {
  Step& step = *value.step;
  bool in_step = value.device.is_cpu() && step.target.is_contiguous(), one_dtype = true;
  for (const auto& [position, source, geometry] : step.sources) {
    in_step &= source->device.is_cpu() &&
               (geometry.sizes.empty() || (geometry.sizes == step.target.sizes && geometry.is_contiguous()));
    one_dtype &= geometry.dtype == step.target.dtype;
  }
  const bool finite = reads_finite_numbers(value);
  const bool exact = kind == Kind::kArithmetic && finite && one_dtype && is_rounded_once(step);
  const bool moves_bytes = kind == Kind::kFill || kind == Kind::kCopy;
  step.sliceable |= in_step && (exact || (moves_bytes && (one_dtype || finite)));
  if (step.sliceable || !value.device.is_cpu()) step.call.settings.threads.reset();
  if (finite && (exact || moves_bytes || kind == Kind::kDraw)) value.finite_as = step.target.dtype;
}

}  // namespace memkit::lazy
