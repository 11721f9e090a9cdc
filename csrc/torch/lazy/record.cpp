#include "torch/lazy/record.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/strides.h>

#include "torch/compat.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/draws.h"
#include "torch/lazy/eager.h"
#include "torch/lazy/slicing.h"
#include "torch/ops/facts.h"

namespace memkit::lazy {
namespace {

// Past these, a recipe would cost more than the tensor that it stands for.
constexpr size_t kLongestHistory = 1 << 16;
constexpr size_t kCopiedShare = 4;
constexpr size_t kAlwaysCopiedBytes = 4096;
// A stand-in has two elements a dimension.
constexpr int64_t kMostDimensions = 16;
// So that recording a copy takes a bounded time, however often its source has been written.
constexpr int kMostStepsSearched = 4096;
// A concatenation gives each run of this size a step of its own.
constexpr int64_t kLongRunBytes = 1 << 20;

bool is_pointwise(Kind kind) { return kind == Kind::kArithmetic || kind == Kind::kPointwise; }
bool is_number(const Operand& operand) { return operand.tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

bool can_run_twice(const Call& call, c10::Device device) {
  return device.is_cpu() || ops::facts_of(call.op).repeats(call.arguments(), device);
}

// Integers that meet a fraction are computed in the default dtype, which is global and cannot be replayed.
bool may_use_default_dtype(const Call& call, c10::ScalarType result) {
  bool fraction = c10::isFloatingType(result), floating_tensor = false, complex = false;
  for (const auto& operand : call.operands) {
    (is_number(operand) ? fraction : floating_tensor) |= operand.tensor.is_floating_point();
    complex |= operand.tensor.is_complex();
  }
  for (const auto& argument : call.arguments()) {
    fraction |= argument.isDouble();
    complex |= argument.isComplexDouble();
  }
  return complex || (fraction && !floating_tensor);
}

// The bytes of real tensors that the step would have to copy, or nothing if the operands rule recording out.
std::optional<size_t> bytes_to_copy(const Call& call, c10::Device device) {
  size_t bytes = 0;
  for (const auto& operand : call.operands) {
    const auto& tensor = operand.tensor;
    if (!is_ordinary(tensor.key_set()) || tensor.dim() > kMostDimensions) return std::nullopt;
    bool may_cross_devices = call.kind == Kind::kCopy || (is_pointwise(call.kind) && is_number(operand));
    if (tensor.device() != device && !may_cross_devices) return std::nullopt;
    if (operand.lazy()) continue;
    if (!tensor.is_cpu() && tensor.device() != device) return std::nullopt;
    if (tensor.dim() > 0) bytes += Geometry::of(tensor).footprint().size();
  }
  return bytes;
}

bool worth_copying(size_t copied, size_t saved) { return copied <= std::max(kAlwaysCopiedBytes, saved / kCopiedShare); }

// A real tensor can change behind our back, so the step gets its own copy, on the host.
at::Tensor private_copy(const at::Tensor& tensor) {
  auto geometry = Geometry::of(tensor);
  const auto [begin, end] = geometry.footprint();
  auto bytes = allocate(end - begin, c10::kCPU);
  if (begin < end)
    bytes_of(bytes).copy_(Geometry::contiguous({0}, c10::kByte).elements(begin, end).over(storage_of(tensor)));
  geometry.offset = 0;
  auto copy = geometry.over(std::move(bytes));
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

bool only_moves_bytes(const Step& step) {
  return step.sliceable && kind_of(step.call.op) == Kind::kCopy && step.sources.size() == 1 &&
         step.sources[0].geometry.dtype == step.target.dtype && step.sources[0].geometry.sizes == step.target.sizes;
}

// If an earlier copy wrote all that `source` reads, reads from where that came. A concatenation of stacks then needs
// only one of their parts at a time.
void skip_earlier_copy(Source& source) {
  const Range read = source.geometry.footprint();
  const Value* value = source.value.get();
  for (int i = 0; i < kMostStepsSearched && value && value->step; ++i, value = value->previous.get()) {
    const Step& step = *value->step;
    const Range written = step.target.footprint();
    if (written.intersect(read).empty()) continue;
    if (!written.contains(read) || !only_moves_bytes(step) || step.target.dtype != source.geometry.dtype) return;
    source.geometry.offset += step.sources[0].geometry.offset - step.target.offset;
    source.value = ValuePtr(step.sources[0].value);
    return;
  }
}

void add_sources(Step& step, const Call& call) {
  BareKernels bare;
  for (const auto& operand : call.operands) {
    if (operand.written) continue;
    if (auto* storage = operand.lazy(); storage && operand.tensor.numel() > 0) {
      step.sources.push_back({operand.position, storage->value(), Geometry::of(operand.tensor)});
      if (call.kind == Kind::kCopy) skip_earlier_copy(step.sources.back());
      continue;
    }
    auto copy = private_copy(operand.tensor);
    if (copy.numel() == 0 || (copy.dim() == 0 && operand.tensor.is_cpu())) {
      put(step.call.arguments, operand.position, copy.to(operand.tensor.device()));
      continue;
    }
    auto constant = std::make_shared<Value>(copy.storage().nbytes(), operand.tensor.device());
    constant->bytes = copy.storage();
    step.sources.push_back({operand.position, std::move(constant), Geometry::of(copy)});
  }
}

c10::DimVector cut_down(c10::IntArrayRef sizes) {
  c10::DimVector small;
  for (int64_t size : sizes) small.push_back(std::min<int64_t>(size, 2));
  return small;
}

// Runs a pointwise call on tiny tensors of ones, which raises whatever its dtypes and scalars would. Returns the
// geometry of the full-size result if the tiny one is plainly contiguous.
std::optional<Geometry> run_on_stand_ins(const Call& call) {
  auto stack = copy_arguments(call.arguments());
  c10::DimVector sizes;
  for (const auto& [position, tensor, written] : call.operands) {
    sizes = at::infer_size_dimvector(sizes, tensor.sizes());
    if (tensor.dim() == 0 && tensor.is_cpu() && !LazyStorage::of(tensor)) continue;
    auto small = Geometry::contiguous(cut_down(tensor.sizes()), tensor.scalar_type());
    put(stack, position, small.over(allocate(small.footprint().end, c10::kCPU)).fill_(1));
  }
  call.op.callBoxed(stack);
  auto result = Geometry::of(stack[0].toTensor());
  if (result != Geometry::contiguous(cut_down(sizes), result.dtype)) return std::nullopt;
  return Geometry::contiguous(sizes, result.dtype);
}

// Whether a write can be recorded as far as its target goes. Overlap is left to eager, whose errors depend on it.
bool can_write(const Call& call, const Operand& target) {
  auto* storage = target.lazy();
  if (!storage || target.tensor.numel() == 0 || storage->value()->history >= kLongestHistory) return false;
  if (!call.may_write(target.tensor) || at::has_internal_overlap(target.tensor) == at::MemOverlap::Yes) return false;
  const auto geometry = Geometry::of(target.tensor);
  return std::ranges::all_of(call.operands, [&](const Operand& operand) {
    if (operand.written || operand.lazy() != storage) return true;
    auto other = Geometry::of(operand.tensor);
    return other.footprint().intersect(geometry.footprint()).empty() ||
           (other == geometry && (is_pointwise(call.kind) || call.kind == Kind::kCopy));
  });
}

// Finds the errors of a write, and moves the generator past it.
bool try_write(const Call& call, Step& step, c10::Device device) {
  if (call.kind == Kind::kDraw || call.kind == Kind::kOpaqueDraw) {
    size_t argument = *call.op.schema().argumentIndexWithName("generator");
    auto generator = generator_for(step.call.arguments[argument], device);
    if (!generator) return false;
    step.call.arguments[argument] = c10::IValue();
    step.call.random = {argument, {}, {}};
    return succeeds([&] { skip_draw(step, *generator, device, call.kind == Kind::kDraw); });
  }
  bool fits = false;
  if (call.kind == Kind::kRunTwice) {
    // The target's old contents cannot cause an error, so uninitialized memory stands in for them.
    if (!can_run_twice(call, device) || std::ranges::count_if(call.operands, &Operand::lazy) > 1) return false;
    return succeeds([&] {
             const size_t nbytes = call.target()->lazy()->nbytes();
             auto stack = copy_arguments(call.arguments());
             stack[step.written->argument] =
                 step.target.over(device.is_cpu() ? reserve(nbytes, {}) : allocate(nbytes, device));
             call.op.callBoxed(stack);
             fits = Geometry::of(stack[0].toTensor()) == step.target;
           }) &&
           fits;
  }
  if (is_pointwise(call.kind) && may_use_default_dtype(call, step.target.dtype)) return false;
  return succeeds([&] {
           auto result = run_on_stand_ins(call);
           fits = result && result->sizes == step.target.sizes;
         }) &&
         fits;
}

// A copy of one whole storage onto another of the same layout needs no step: the two can share the value.
bool share_value(const Call& call, const Operand& target) {
  if (call.kind != Kind::kCopy || !call.overwrites_whole_storage()) return false;
  const Operand& source = call.operands[1];
  if (!source.lazy() || source.lazy()->nbytes() != target.lazy()->nbytes() || !is_ordinary(source.tensor.key_set()) ||
      !is_ordinary(target.tensor.key_set()) || source.tensor.device() != target.tensor.device() ||
      Geometry::of(source.tensor) != Geometry::of(target.tensor))
    return false;
  ValuePtr value = source.lazy()->value();
  // A write leaves its target where it lies, and the CPU's kernels round by alignment.
  if (const size_t misalignment = target.lazy()->value()->misalignment; value->misalignment != misalignment) {
    if (!value->file) return false;
    const ValuePtr stored = std::exchange(value, std::make_shared<Value>(value->nbytes, value->device));
    value->file = stored->file;
    value->file_offset = stored->file_offset;
    value->misalignment = misalignment;
  }
  target.lazy()->set_value(std::move(value));
  call.answer_in_place(target.tensor);
  return true;
}

bool defer_write(const Call& call, const Operand& target) {
  if (!can_write(call, target)) return false;
  if (share_value(call, target)) return true;
  LazyStorage& storage = *target.lazy();
  ValuePtr previous = call.overwrites_whole_storage() ? nullptr : storage.value();
  auto copied = bytes_to_copy(call, storage.device());
  if (!copied) return false;
  if (previous) *copied += previous->copied_bytes;
  if (!worth_copying(*copied, storage.nbytes())) return false;

  Step step = begin_step(call, Geometry::of(target.tensor));
  step.written = target.position;
  step.overwrites = !is_pointwise(call.kind) && call.kind != Kind::kRunTwice;
  if (call.kind == Kind::kCopy) step.call.arguments.back() = false;  // non_blocking: scratch buffers die at once.
  if (!try_write(call, step, storage.device())) return false;
  add_sources(step, call);

  auto value = std::make_shared<Value>(storage.nbytes(), storage.device());
  value->history = previous ? previous->history + 1 : 1;
  value->copied_bytes = *copied;
  value->misalignment = storage.value()->misalignment;
  value->previous = std::move(previous);
  value->step = std::move(step);
  decide_slicing(*value, call);
  storage.set_value(std::move(value));
  call.answer_in_place(target.tensor);
  return true;
}

at::Tensor lazy_result(Step step, size_t nbytes, c10::Device device) {
  auto value = std::make_shared<Value>(nbytes, device);
  value->step = std::move(step);
  if (!device.is_cpu()) value->step->call.settings.threads.reset();
  return make_lazy_tensor(value->step->target, value);
}

bool defer_pointwise_result(const Call& call, c10::Device device, size_t copied) {
  std::optional<Geometry> result;
  if (!succeeds([&] { result = run_on_stand_ins(call); }) || !result || result->numel() == 0) return false;
  const size_t nbytes = result->footprint().end;
  if (may_use_default_dtype(call, result->dtype) || !worth_copying(copied, nbytes)) return false;
  Step step = begin_step(call, *result);
  add_sources(step, call);
  const auto tensor = lazy_result(std::move(step), nbytes, device);
  decide_slicing(*LazyStorage::of(tensor)->value(), call);
  call.answer(tensor);
  return true;
}

// Runs the call, then swaps each result for a recipe.
void run_and_record(const Call& call) {
  Step step = begin_step(call, {});
  // On a GPU, a switch chooses the library that factorizes a matrix.
  if (!call.operands[0].tensor.is_cpu()) step.call.settings.backends = ops::BackendSettings::current();
  add_sources(step, call);
  run_for_real(call, /*inside_block=*/true);
  const size_t count = call.op.schema().returns().size();
  for (step.result = 0; step.result < count; ++step.result) {
    auto& slot = call.stack[call.stack.size() - count + step.result];
    const auto& result = slot.toTensor();
    if (result.numel() == 0 || !is_ordinary(result.key_set()) || result.is_view() ||
        !compat::has_no_other_owner(result) || compat::has_other_owners(result.storage()))
      continue;
    step.target = Geometry::of(result);
    slot = lazy_result(step, result.storage().nbytes(), result.device());
  }
}

// The contiguous result of `cat`, unless it may fail, promote a dtype or choose another memory format.
std::optional<Geometry> concatenated(const Call& call, int64_t dim) {
  const auto& first = call.operands[0].tensor;
  const auto dtype = first.scalar_type();
  const bool holds_numbers = c10::isIntegralType(dtype, /*includeBool=*/true) || c10::isComplexType(dtype) ||
                             (c10::isFloatingType(dtype) && dtype != c10::ScalarType::Float4_e2m1fn_x2);
  if (!holds_numbers || dim < 0 || dim >= first.dim()) return std::nullopt;
  c10::DimVector sizes(first.sizes());
  int64_t length = 0;
  bool contiguous = false;
  for (const auto& [position, part, written] : call.operands) {
    if (part.dim() != first.dim() || part.scalar_type() != dtype || part.device() != first.device())
      return std::nullopt;
    length += sizes[dim] = part.size(dim);
    if (part.sizes() != c10::IntArrayRef(sizes) || part.numel() == 0) return std::nullopt;
    contiguous |= part.suggest_memory_format() == c10::MemoryFormat::Contiguous;
  }
  sizes[dim] = length;
  return contiguous ? std::optional(Geometry::contiguous(sizes, dtype)) : std::nullopt;
}

// Records `cat` as copies into an empty tensor, so that nothing is read now, and any part can be computed alone.
bool defer_concatenation(const Call& call) {
  int64_t dim = call.argument("dim").toInt();
  if (dim < 0) dim += call.operands[0].tensor.dim();
  const auto geometry = concatenated(call, dim);
  if (!geometry) return false;
  auto blank = std::make_shared<Value>(geometry->footprint().end, call.operands[0].tensor.device());
  blank->finite_as = geometry->dtype;
  const auto result = make_lazy_tensor(*geometry, std::move(blank));
  const int64_t rows = c10::multiply_integers(result.sizes().slice(0, dim));
  at::AutoDispatchBelowADInplaceOrView no_version_bump;
  int64_t start = 0;
  for (const auto& [position, part, written] : call.operands) {
    const auto place = result.narrow(dim, start, part.size(dim));
    start += part.size(dim);
    if (!part.is_contiguous() || int64_t(part.nbytes()) < rows * kLongRunBytes) {
      place.copy_(part);
      continue;
    }
    const auto into = place.view({rows, -1}), from = part.view({rows, -1});
    for (int64_t row = 0; row < rows; ++row) into.select(0, row).copy_(from.select(0, row));
  }
  call.answer(result);
  return true;
}

bool defer_result(const Call& call) {
  auto first = std::ranges::find_if(call.operands, &Operand::lazy);
  if (first == call.operands.end() || !(is_pointwise(call.kind) || call.kind == Kind::kRunTwice)) return false;
  if (call.op.operator_name().name == "aten::cat" && call.argument("dim").isInt() && defer_concatenation(call))
    return true;
  const auto device = first->tensor.device();
  auto copied = bytes_to_copy(call, device);
  if (!copied) return false;
  // Only then do the stand-ins show the result's strides.
  bool contiguous = std::ranges::all_of(call.operands, [](const Operand& operand) {
    return operand.tensor.strides() == c10::contiguous_strides(operand.tensor.sizes());
  });
  if (is_pointwise(call.kind) && contiguous) return defer_pointwise_result(call, device, *copied);
  if (!can_run_twice(call, device) || !worth_copying(*copied, first->tensor.nbytes())) return false;
  // The result's dtype is not known yet, so assume the worst.
  if (is_pointwise(call.kind) && may_use_default_dtype(call, c10::kFloat)) return false;
  run_and_record(call);
  return true;
}

}  // namespace

Step begin_step(const Call& call, Geometry target) {
  Step step{{call.op, call.arguments(), c10::kCPU}, std::move(target)};
  for (const auto& operand : call.operands) put(step.call.arguments, operand.position, at::Tensor());
  // It will run on the bare kernels, and nothing that depends on a backend's switches is recorded.
  step.call.settings.grad = step.call.settings.autocast = false;
  step.call.settings.backends.reset();
  return step;
}

bool succeeds(c10::function_ref<void()> trial) {
  BareKernels bare;
  try {
    trial();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

bool defer(const Call& call) {
  if (call.kind < Kind::kFill || call.autograd_is_watching()) return false;
  RecipeLock lock;
  if (std::ranges::none_of(call.operands, &Operand::written)) return defer_result(call);
  return call.target() && defer_write(call, *call.target());
}

}  // namespace memkit::lazy
