#include "torch/checkpoint/recorder.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/current_stream.h"

namespace memkit::checkpoint {
namespace {

// State such as running statistics is copied so that its readers can run again. Larger state is not worth it.
constexpr size_t kLargestCopiedState = 1 << 20;

thread_local Recorder* active_recorder = nullptr;

void tape_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard inner_calls_unseen(kTapeKey);
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTapeKey);
  active_recorder ? active_recorder->record(op, keys, *stack) : op.redispatchBoxed(keys, stack);
}

// The forward of a custom autograd Function, which is where foreign kernels and compiled code run.
bool in_custom_function() { return !c10::AutogradState::get_tls_state().get_fw_grad_mode(); }

void add_shape(Op& op, const Geometry& geometry) {
  for (const auto& numbers : {geometry.sizes, geometry.strides})
    for (int64_t number : numbers) op.shapes = c10::hash_combine(op.shapes, number);
  op.shapes = c10::hash_combine(op.shapes, size_t(geometry.dtype));
}

}  // namespace

Recorder::Recorder(Tape& tape, std::vector<std::shared_ptr<Guide>> guides, bool trial)
    : keeper(tape, std::move(guides), !trial),
      tape_(tape),
      trial_(trial),
      graph_task_(torch::autograd::get_current_graph_task_id()) {
  [[maybe_unused]] static auto* registration = new auto(c10::Dispatcher::singleton().registerFallback(
      kTapeKey, c10::KernelFunction::makeFromBoxedFunction<&tape_kernel>(), "torch-memkit"));
  key_.emplace(kTapeKey);
  eager_.emplace(Modes{.host_allocator = current_modes.host_allocator});
  active_recorder = this;
}

Recorder::~Recorder() {
  if (active_recorder == this) active_recorder = nullptr;
}

bool Recorder::is_recording() { return active_recorder != nullptr; }

int64_t Recorder::unexplained() const {
  int64_t known = tape_.held_bytes;
  for (int index : live_)
    if (!tape_.values[tape_.buffers[index].value].held) known += tape_.buffers[index].nbytes;
  return std::max<int64_t>(tape_.meter.current() - known, 0);
}

void Recorder::catch_up() {
  for (int index : std::exchange(just_written_, {}))
    tape_.buffers[index].versions = tape_.buffers[index].count_versions();
  notice_emptied();
  std::erase_if(live_, [&](int index) {
    Buffer& buffer = tape_.buffers[index];
    if (tape_.program_holds(buffer) && !buffer.emptied) return false;
    buffer.released = tape_.ops.size();
    keeper.program_released(buffer.value);
    return true;
  });
}

// Moves a fixed value to a copy of its own, before its buffer changes.
void Recorder::preserve(int index) {
  const auto copy = copy_of(tape_.values[index].held);
  tape_.drop(index);
  const int buffer = tape_.add_buffer(copy, tape_.ops.size());
  tape_.buffers[buffer].value = index;
  tape_.buffers[buffer].released = tape_.ops.size() + 1;
  const int old = std::exchange(tape_.values[index].buffer, buffer);
  tape_.hold(index, copy);
  tape_.add_value(old, -1);
  tape_.fix(tape_.buffers[old]);
}

void Recorder::note_generator(Op& op, const Traits& traits) {
  Call& call = op.call;
  call.generator_argument = traits.generator;
  if (traits.generator && call.arguments[*traits.generator].isGenerator()) {
    call.generator = call.arguments[*traits.generator].toGenerator();
  } else {
    call.generator = at::globalContext().defaultGenerator(tape_.device);
  }
  call.generator_before = call.generator->clone();
  if (trial_)
    undo_.push_back(
        [now = *call.generator, before = *call.generator_before]() mutable { now.set_state(before.get_state()); });
}

void Recorder::note_write(Op& op, int index, const at::Tensor& tensor, bool repeatable) {
  Buffer& buffer = tape_.buffers[index];
  buffer.written = true;
  just_written_.push_back(index);
  if (buffer.emptied) return;
  repeatable &= !tape_.values[buffer.value].fixed();
  tape_.drop(buffer.value);
  buffer.nbytes = tensor.storage().nbytes();
  const int value = tape_.add_value(index, repeatable ? int(tape_.ops.size()) : -1);
  keeper.consider(value, tensor.storage());
  seal(tape_.values[value], in_custom_function());
}

void Recorder::note_result(Op& op, const Traits& traits, const at::Tensor& result) {
  op.results.push_back(-1);
  if (!is_dense(result)) return;
  add_shape(op, op.result_shapes.emplace_back(Geometry::of(result)));
  if (Buffer* buffer = tape_.find(result)) {
    // An alias that autograd does not know as one, such as matmul's result, counts its own writes.
    if (traits.makes_results) buffer->add_counter(result);
    return;
  }
  const int index = tape_.add_buffer(result.storage(), tape_.ops.size());
  Buffer& buffer = tape_.buffers[index];
  buffer.add_counter(result);
  const int value = op.results.back() = tape_.add_value(index, op.repeatable ? int(tape_.ops.size()) : -1);
  if (!buffer.ours()) return;
  live_.push_back(index);
  op.workspace -= buffer.nbytes;
  tape_.values[value].blank = op.repeatable && traits.leaves_blank;
  keeper.consider(value, result.storage());
  seal(tape_.values[value], in_custom_function());
}

void Recorder::record(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const Traits& traits = traits_of(handle);
  if (traits.ignored) return handle.redispatchBoxed(keys, &stack);
  const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
  const bool in_function = in_custom_function();
  const bool reads_bytes = !traits.is_view && !traits.changes_shape;
  std::unique_lock lock(tape_mutex);
  catch_up();

  Op op{{handle, arguments.vec(), {}, Settings::current(tape_.device)}};
  op.node = int64_t(at::sequence_number::peek()) - 1;
  op.structure = op.shapes = traits.hash;
  op.opaque = op.foreign_hooks = at::SavedTensorDefaultHooks::get_tls_state().stack.size() > 1;
  op.after_emptying = std::exchange(emptied_, false);
  op.unexplained = unexplained();
  const bool in_plain_backward = !op.call.settings.grad && torch::autograd::get_current_graph_task_id() != graph_task_;
  op.repeatable = traits.repeatable && (tape_.device.is_cpu() || traits.repeatable_on_accelerator) && !traits.is_view &&
                  !traits.changes_shape && !in_plain_backward && current_stream(tape_.device) == tape_.stream;
  for (auto& argument : op.call.arguments) {
    if (argument.isInt()) op.shapes = c10::hash_combine(op.shapes, argument.toInt());
    if (argument.isList()) argument = argument.toList().copy();
  }

  std::vector<std::pair<int, at::Tensor>> targets;  // Each buffer that it writes, once.
  std::vector<int> operand_targets;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, size_t argument, std::optional<size_t> item) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if (!is_dense(tensor)) {
      op.repeatable = false;
      op.opaque = true;
      return;
    }
    if (traits.reads_no_bytes) {
      // Or a dropout mask could only be drawn again after the product that it is shaped like.
      op.call.arguments[argument] = Shape::of(tensor).hollow(tensor.device());
      op.elements += tensor.numel();
      return;
    }
    const int index = see(tensor, in_function);
    Buffer& buffer = tape_.buffers[index];
    const bool writes = traits.writes_to(argument, arguments);
    const bool covers = tensor.nbytes() == buffer.nbytes && tensor.is_non_overlapping_and_dense();
    const bool fills = writes && covers && (traits.fills || handle.schema().arguments()[argument].is_out());
    if (tape_.values[buffer.value].blank && reads_bytes && !fills) tape_.fix(buffer);
    if (traits.changes_shape) just_written_.push_back(index);
    if (writes && !std::ranges::count(targets, index, &std::pair<int, at::Tensor>::first))
      targets.emplace_back(index, tensor);
    const bool writes_fixed = writes && tape_.values[buffer.value].fixed();
    op.repeatable &= may_read(tape_.values[buffer.value], in_function) && (tensor.numel() > 0 || !writes) &&
                     !(writes_fixed && (!traits.makes_results || buffer.nbytes > kLargestCopiedState));
    op.call.operands.push_back({argument, item, Shape::of(tensor), tensor.requires_grad(), buffer.value});
    operand_targets.push_back(writes ? index : -1);
    add_shape(op, op.call.operands.back().shape.geometry);
    op.structure = c10::get_hash(op.structure, buffer.value, int(tensor.scalar_type()));
    op.opaque |= tensor.device() != tape_.device && tensor.dim() > 0;
    op.elements += tensor.numel();
    item ? op.call.arguments[argument].toList().set(*item, at::Tensor()) : void(op.call.arguments[argument] = {});
  });
  keeper.check_guides(tape_.ops.size(), op);
  if (traits.random) note_generator(op, traits);

  // Until it has run, nobody knows whether it makes anything. Those that do not, such as `item`, give these back.
  std::vector<int> new_sources;
  for (const auto& operand : op.repeatable ? op.call.operands : std::vector<Operand>()) {
    Value& value = tape_.values[operand.value];
    if (!std::exchange(value.source, true)) new_sources.push_back(operand.value);
    if (value.fixed() && !value.held) tape_.fix(tape_.buffers[value.buffer]);
  }
  for (const auto& [index, tensor] : targets) {
    if (trial_ && !tape_.buffers[index].written && !tape_.buffers[index].ours() &&
        handle.schema().name().starts_with("aten::"))
      undo_.push_back([storage = tensor.storage(), before = bytes_of(tensor.storage()).to(c10::kCPU, false, true)] {
        if (storage.nbytes() == before.nbytes()) bytes_of(storage).copy_(before);
      });
    const Value& value = tape_.values[tape_.buffers[index].value];
    if (value.fixed() && value.source && !tape_.buffers[index].emptied) preserve(tape_.buffers[index].value);
  }

  tape_.meter.take_peak();
  const int64_t before = tape_.meter.current();
  lock.unlock();
  handle.redispatchBoxed(keys, &stack);
  lock.lock();
  op.workspace = tape_.meter.take_peak() - before;

  const auto results = torch::jit::last(stack, handle.schema().returns().size());
  for_each_tensor(results, [&](const at::Tensor& result, size_t, std::optional<size_t>) {
    op.repeatable &= is_dense(result) && (result.device() == tape_.device || result.nbytes() == 0);
    op.opaque |= !is_dense(result) || (result.device() != tape_.device && result.dim() > 0);
  });
  for (const auto& [index, tensor] : targets) op.repeatable &= tensor.storage().nbytes() == tape_.buffers[index].nbytes;
  for (const auto& [index, tensor] : targets) note_write(op, index, tensor, op.repeatable);
  for (size_t i = 0; i < operand_targets.size(); ++i)
    if (operand_targets[i] >= 0) op.call.operands[i].result = tape_.buffers[operand_targets[i]].value;
  for_each_tensor(results,
                  [&](const at::Tensor& result, size_t, std::optional<size_t>) { note_result(op, traits, result); });
  op.workspace = std::max<int64_t>(op.workspace, 0);
  op.repeatable &= !targets.empty() || std::ranges::any_of(op.results, [](int value) { return value >= 0; });
  for (int index : new_sources) {
    Value& value = tape_.values[index];
    value.source = op.repeatable;
    if (value.fixed() && value.source) fixed_sources_.push_back(index);
    if (value.fixed() && !value.source && !tape_.buffers[value.buffer].tickets) tape_.drop(index);
  }
  if (!op.repeatable) op.call.arguments.clear();
  tape_.ops.push_back(std::move(op));
}

int Recorder::save(const at::Tensor& tensor) {
  c10::impl::ExcludeDispatchKeyGuard unrecorded(kTapeKey);
  for (int index : just_written_) tape_.buffers[index].versions = tape_.buffers[index].count_versions();
  if (!is_dense(tensor) || !tape_.find(tensor) || !tape_.find(tensor)->ours()) return -1;
  const int index = see(tensor, false);
  Buffer& buffer = tape_.buffers[index];
  ++buffer.tickets;
  // A node on another stream would not wait for a recomputation.
  if (current_stream(tape_.device) != tape_.stream || tape_.values[buffer.value].blank) tape_.fix(buffer);
  keeper.consider(buffer.value, tensor.storage());
  return index;
}

c10::Storage Recorder::lend(int index) {
  Buffer& buffer = tape_.buffers[index];
  c10::Storage storage = buffer.storage.lock();
  if (!storage) {
    storage = tape_.obtain(buffer.value, tape_.device.is_cpu());
    tape_.buffer_of.erase(buffer.storage._unsafe_get_target());
    tape_.buffer_of[storage.unsafeGetStorageImpl()] = index;
    buffer.storage = storage.getWeakStorageImpl();
  }
  tape_.values[buffer.value].used_in_forward = true;
  tape_.fix(buffer);
  if (std::exchange(buffer.released, -1) >= 0) live_.push_back(index);
  return storage;
}

void Recorder::stop() {
  if (stopped()) return;
  std::lock_guard lock(tape_mutex);
  key_.reset();
  eager_.reset();
  active_recorder = nullptr;
  catch_up();
  for (int index : live_) {
    const at::Tensor bytes = bytes_of(tape_.buffers[index].storage.lock());
    see(bytes, false);
    if (tape_.values[tape_.buffers[index].value].blank) tape_.fix(tape_.buffers[index]);
  }
  // State that this pass wrote, such as spectral norm's, may be written by another before this one's backward.
  for (int index : fixed_sources_) {
    const Buffer& buffer = tape_.buffers[tape_.values[index].buffer];
    if (buffer.written && !buffer.ours() && buffer.value == index && buffer.nbytes <= kLargestCopiedState &&
        !buffer.differentiable)
      preserve(index);
  }
}

void Recorder::undo() {
  for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
}

}  // namespace memkit::checkpoint
