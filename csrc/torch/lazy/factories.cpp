#include "torch/lazy/factories.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/arange_native.h>
#include <c10/core/DeviceGuard.h>

#include "torch/current_stream.h"
#include "torch/lazy/record.h"
#include "torch/modes.h"
#include "torch/pinned/driver.h"

namespace memkit::lazy {
namespace {

// The device of the new tensor, if that can be lazy.
std::optional<c10::Device> lazy_device(const Call& call) {
  if (call.argument("layout").toOptional<c10::Layout>().value_or(c10::kStrided) != c10::kStrided ||
      call.argument("pin_memory").toOptional<bool>().value_or(false) ||
      c10::isQIntType(call.argument("dtype").toOptional<c10::ScalarType>().value_or(c10::kFloat)))
    return std::nullopt;
  auto device = call.argument("device").toOptional<c10::Device>().value_or(c10::kCPU);
  if (device.is_cpu()) return c10::Device(c10::kCPU);
  if (!device.is_cuda()) return std::nullopt;
  at::globalContext().lazyInitDevice(device.type());
  c10::DeviceGuard guard(device);
  device = guard.current_device();
  if (pinned::is_capturing(current_stream(device))) return std::nullopt;
  return device;
}

c10::Allocator* role_allocator(c10::Device device) { return device.is_cpu() ? current_modes.host_allocator : nullptr; }

c10::DimVector integers(const c10::IValue& list) {
  c10::DimVector result;
  for (const auto& item : list.toListRef()) result.push_back(item.toInt());
  return result;
}

// Torch's own code works out the strides and the size, and raises its own errors.
at::TensorBase empty_from(const Call& call, c10::Allocator* allocator, c10::DispatchKey key) {
  auto sizes = integers(call.argument("size"));
  auto dtype = c10::dtype_or_default(call.argument("dtype").toOptional<c10::ScalarType>());
  if (call.op.operator_name().name == "aten::empty_strided")
    return at::detail::empty_strided_generic(sizes, integers(call.argument("stride")), allocator,
                                             c10::DispatchKeySet(key), dtype);
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(key), dtype,
                                   call.argument("memory_format").toOptional<c10::MemoryFormat>());
}

void answer_empty(const Call& call, at::Tensor tensor) {
  const auto& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
    at::AutoDispatchBelowADInplaceOrView no_version_bump;
    at::native::fill_empty_deterministic_(tensor);
  }
  call.answer(std::move(tensor));
}

Geometry arange_geometry(const Call& call) {
  c10::Scalar bounds[] = {0, 0, 1};
  const char* names[] = {"start", "end", "step"};
  bool integral = true;
  for (int i = 0; i < 3; ++i) {
    if (call.op.schema().argumentIndexWithName(names[i])) bounds[i] = call.argument(names[i]).toScalar();
    integral &= bounds[i].isIntegral(/*includeBool=*/true);
  }
  auto dtype = call.argument("dtype").toOptional<c10::ScalarType>();
  at::Tensor sized =
      at::detail::empty_meta({0}, dtype.value_or(integral ? c10::kLong : c10::get_default_dtype_as_scalartype()));
  return Geometry::of(at::native::arange_out(bounds[0], bounds[1], bounds[2], sized));
}

// A run with the counts cut down gives the dtype and the errors.
Geometry counted_geometry(const Call& call) {
  const auto& schema = call.op.schema();
  auto stack = copy_arguments(call.arguments());
  c10::DimVector sizes;
  for (const char* name : {"steps", "n", "m"}) {
    auto index = schema.argumentIndexWithName(name);
    if (!index) continue;
    sizes.push_back(stack[*index].toInt());
    stack[*index] = std::min<int64_t>(sizes.back(), 2);
  }
  stack[*schema.argumentIndexWithName("device")] = c10::Device(c10::kCPU);
  call.op.callBoxed(stack);
  const auto& sample = stack[0].toTensor();
  sizes.resize(sample.dim(), sizes[0]);
  return Geometry::of(at::detail::empty_meta(sizes, sample.scalar_type()));
}

}  // namespace

bool defer_empty(const Call& call) {
  auto device = lazy_device(call);
  if (!device) return false;
  auto meta = empty_from(call, c10::GetAllocator(c10::kMeta), c10::DispatchKey::Meta);
  auto value = std::make_shared<Value>(meta.storage().nbytes(), *device);
  value->finite_as = meta.scalar_type();
  answer_empty(call, make_lazy_tensor(Geometry::of(meta), std::move(value), role_allocator(*device)));
  return true;
}

bool answer_empty_on_host(const Call& call, c10::Allocator* allocator) {
  if (lazy_device(call) != c10::Device(c10::kCPU)) return false;
  answer_empty(call, empty_from(call, allocator, c10::DispatchKey::CPU));
  return true;
}

bool defer_sequence(const Call& call) {
  auto device = lazy_device(call);
  if (!device) return false;
  std::optional<Geometry> geometry;
  bool valid = succeeds([&] {
    geometry = call.op.operator_name().name == "aten::arange" ? arange_geometry(call) : counted_geometry(call);
  });
  if (!valid || geometry->numel() == 0) return false;
  auto value = std::make_shared<Value>(geometry->footprint().end, *device);
  value->step = begin_step(call, *geometry);
  // The defaults may have changed by the time of the first touch.
  value->step->call.arguments[*call.op.schema().argumentIndexWithName("dtype")] = geometry->dtype;
  value->step->call.arguments[*call.op.schema().argumentIndexWithName("device")] = *device;
  call.answer(make_lazy_tensor(*geometry, std::move(value), role_allocator(*device)));
  return true;
}

}  // namespace memkit::lazy
