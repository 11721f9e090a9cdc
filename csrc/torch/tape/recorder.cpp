#include "torch/tape/recorder.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>

#include "torch/compat.h"
#include "torch/current_stream.h"

namespace memkit::tape {
namespace {

// Measuring an operator's gradient takes its tensors and their gradients. A backward pass holds checkpoints besides.
constexpr int64_t kWorkingSetsToPlan = 2, kWorkingSetsForBackward = 3;

// Equal for operators that one plan serves. A dispatch mode, such as a FLOP counter, renames views and batch norm, and
// the plan that it measures must stay.
size_t identity_of(const c10::OperatorName& name, const ops::Facts& facts) {
  if (facts.is_view) return 1;
  if (name.name == "aten::native_batch_norm" || name.name == "aten::_native_batch_norm_legit") return 2;
  return std::hash<c10::OperatorName>()(name);
}

void add_shape(Op& op, const Geometry& geometry) {
  for (const auto& numbers : {geometry.sizes, geometry.strides})
    for (int64_t number : numbers) op.shapes = c10::hash_combine(op.shapes, number);
  op.shapes = c10::hash_combine(op.shapes, size_t(geometry.dtype));
}

}  // namespace

Recorder::Recorder(Tape& tape, std::vector<std::shared_ptr<ForwardPlan>> plans, bool is_example, pieces::Heads heads)
    : policy(tape, std::move(plans), !is_example),
      tape_(tape),
      is_example_(is_example),
      heads_(std::move(heads)),
      graph_task_(torch::autograd::get_current_graph_task_id()) {
  ops::install_interceptor_kernels();
  if (tape.account) charged_.emplace(tape.account);
  intercepting_.emplace(static_cast<Interceptor*>(this));
  eager_.emplace(Modes{.host_allocator = current_modes.host_allocator});
}

int64_t Recorder::unexplained() const {
  int64_t known = tape_.held_bytes + tape_.mover.leaving_bytes();
  for (int index : live_)
    if (const Buffer& buffer = tape_.buffers[index]; !tape_.values[buffer.value].resident && !buffer.is_left_to_pool)
      known += buffer.nbytes;
  return std::max<int64_t>(tape_.meter.current() - known, 0);
}

// What the budget would leave if all were dropped that can be.
pieces::Room Recorder::room() const {
  int64_t droppable = 0, saved = 0, fixed = 0;
  for (const Value& value : tape_.values)
    if (value.resident && !value.fixed() && !compat::has_other_owners(value.resident))
      droppable += value.resident.nbytes();
  for (const Buffer& buffer : tape_.buffers)
    if (buffer.ours() && buffer.slots) (tape_.values[buffer.value].fixed() ? fixed : saved) += buffer.nbytes;
  // A pool makes room for planning, which happens once, and an accelerator's link is too slow to spend on each step.
  const bool plans_freely = tape_.account && !tape_.device.is_cpu();
  const int64_t planning =
      plans_freely ? 0 : std::max(kWorkingSetsToPlan * working_set_, heads_.largest_gradient + working_set_);
  const int64_t backward =
      heads_.gradients + fixed + std::min(saved + working_set_, kWorkingSetsForBackward * working_set_);
  return {heads_.budget - tape_.meter.current() + droppable, heads_.budget - planning, heads_.budget - backward};
}

// The pool evicts all other state when the pass needs the room, but not what the operator itself reads.
int64_t Recorder::state_bytes_of(const Op& op) const {
  std::unordered_set<int> counted;
  int64_t total = 0;
  for (const auto& operand : op.call.operands) {
    const int index = tape_.values[operand.value].buffer;
    const Buffer& buffer = tape_.buffers[index];
    const auto cell = buffer.ours() ? nullptr : pool::cell_of(c10::Storage(buffer.storage.lock()));
    if (cell && cell->account == tape_.account && counted.insert(index).second) total += buffer.nbytes;
  }
  return total;
}

bool Recorder::has_foreign_hooks() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size() > 1; }

void Recorder::catch_up() {
  tape_.saved_objects.release_dropped();
  for (int index : std::exchange(just_written_, {}))
    tape_.buffers[index].versions = tape_.buffers[index].count_versions();
  notice_emptied();
  for (int index : std::exchange(tape_.touched, {})) notice_write(index);
  std::erase_if(live_, [&](int index) {
    Buffer& buffer = tape_.buffers[index];
    if (tape_.program_holds(buffer) && !buffer.emptied) return false;
    notice_write(index);
    if (!buffer.exposed) buffer.watch.reset();  // Nobody can reach it any more.
    buffer.released = tape_.ops.size();
    policy.program_released(buffer.value);
    return true;
  });
}

// Moves a fixed value to a copy of its own, before its buffer changes.
void Recorder::preserve(int index) {
  const auto copy = copy_of(tape_.values[index].resident);
  tape_.drop(index);
  const int buffer = tape_.add_buffer(copy, tape_.ops.size());
  tape_.buffers[buffer].value = index;
  tape_.buffers[buffer].released = tape_.ops.size() + 1;
  const int old = std::exchange(tape_.values[index].buffer, buffer);
  tape_.hold(index, copy);
  tape_.add_value(old, -1);
  tape_.fix(tape_.buffers[old]);
}

void Recorder::note_generator(Call& call, const ops::Facts& facts) {
  call.capture_generator(facts.generator);
  if (!is_example_) return;
  // Setting a CUDA generator's state makes cuDNN's RNNs seed their dropout again, so only if they just did.
  undo_.push_back([this, now = call.random->generator, before = call.random->before]() mutable {
    const bool offset_is_all = now.device().is_cuda() && now.current_seed() == before.current_seed();
    offset_is_all && !seeded_rnn_dropout_ ? now.set_offset(before.get_offset()) : now.set_state(before.get_state());
  });
}

// What a library takes the first time that it meets an operator is not what the operator needs from then on.
void Recorder::warm_up(const ops::Intercepted& call, const ops::Facts& facts, size_t shapes) {
  thread_local std::unordered_set<size_t> searched;
  tape_.multiplies_matrices |= facts.multiplies_matrices;
  if (facts.multiplies_matrices) tape_.take_library_workspace();
  if (!facts.searches_for_algorithm(tape_.device) || !searched.insert(shapes).second) return;
  auto stack = ops::copy_arguments(ops::arguments_of(call.op, call.stack));
  ops::Intercepted{call.op, call.keys, stack, call.resolves_negation}.run();
}

void Recorder::note_write(int index, const at::Tensor& tensor, bool repeatable) {
  Buffer& buffer = tape_.buffers[index];
  buffer.written = true;
  just_written_.push_back(index);
  if (buffer.emptied) return;
  repeatable &= !tape_.values[buffer.value].fixed();
  tape_.drop(buffer.value);
  buffer.nbytes = lazy::storage_of(tensor).nbytes();
  const int value = tape_.add_value(index, repeatable ? int(tape_.ops.size()) : -1);
  policy.consider(value, lazy::storage_of(tensor));
  distrust(buffer, in_custom_function());
}

void Recorder::note_result(Op& op, const ops::Facts& facts, const at::Tensor& result) {
  op.results.push_back(-1);
  if (!is_dense(result)) return;
  add_shape(op, op.result_shapes.emplace_back(Geometry::of(result)));
  if (Buffer* buffer = tape_.find(result)) {
    // An alias that autograd does not know as one, such as matmul's result, counts its own writes.
    if (facts.makes_results) buffer->add_counter(result);
    return;
  }
  const int index = tape_.add_buffer(lazy::storage_of(result), tape_.ops.size());
  Buffer& buffer = tape_.buffers[index];
  buffer.add_counter(result);
  const int value = op.results.back() =
      tape_.add_value(index, op.repeatable && buffer.ours() ? int(tape_.ops.size()) : -1);
  tape_.watch(index, result);
  if (!buffer.ours()) return;
  live_.push_back(index);
  op.workspace -= buffer.nbytes;
  tape_.values[value].blank = op.repeatable && facts.leaves_uninitialized;
  policy.consider(value, lazy::storage_of(result));
  distrust(buffer, in_custom_function());
}

void Recorder::intercept(const ops::Intercepted& call) {
  const auto& handle = call.op;
  const auto& name = handle.operator_name();
  if (name.name == "aten::detach") return call.run();  // A dispatch mode adds these.
  if (draw_as_bits(call)) return;
  const ops::Facts& facts = ops::facts_of(handle);
  const auto arguments = ops::arguments_of(handle, call.stack);
  const bool in_function = in_custom_function();
  const bool reads_bytes = !facts.is_view && !facts.changes_shape;
  std::unique_lock lock(locks::residency);
  catch_up();

  Op op{Call(handle, arguments, tape_.device.type())};
  if (facts.random) note_generator(op.call, facts);
  seeded_rnn_dropout_ |= name.name == "aten::_cudnn_init_dropout_state";
  op.node = int64_t(at::sequence_number::peek()) - 1;
  op.structure = op.shapes = identity_of(name, facts);
  op.opaque = op.foreign_hooks = has_foreign_hooks();
  op.under_dispatch_mode = call.keys.has(c10::DispatchKey::Python);
  op.after_emptying = std::exchange(emptied_, false);
  op.unexplained = unexplained();
  const bool in_plain_backward = !op.call.settings.grad && torch::autograd::get_current_graph_task_id() != graph_task_;
  op.repeatable = facts.repeats(arguments, tape_.device) && !facts.is_view && !facts.changes_shape &&
                  !in_plain_backward && current_stream(tape_.device) == tape_.stream;
  for (const auto& argument : arguments)
    if (argument.isInt()) op.shapes = c10::hash_combine(op.shapes, argument.toInt());

  std::vector<std::pair<int, at::Tensor>> targets;  // Each buffer that it writes, once.
  std::vector<int> operand_targets;
  writes::Pause declared;
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position position) {
    const size_t argument = position.argument;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if (!is_dense(tensor)) {
      op.repeatable = false;
      op.opaque = true;
      op.in_pieces.workspace = std::max(op.in_pieces.workspace, pieces::needs_of(tensor).workspace);
      return;
    }
    if (facts.reads_only_shapes) {
      // Or a dropout mask could only be drawn again after the product that it is shaped like.
      op.call.arguments[argument] = Shape::of(tensor).hollow(tensor.device());
      op.elements += tensor.numel();
      return;
    }
    const int index = see(tensor, in_function);
    Buffer& buffer = tape_.buffers[index];
    const bool writes = facts.writes_to(argument, arguments);
    if (writes || facts.changes_shape) writes::announce(lazy::storage_of(tensor), buffer.watch.get());
    if (!facts.is_view) declared.add(lazy::storage_of(tensor));
    const bool covers = tensor.nbytes() == buffer.nbytes && tensor.is_non_overlapping_and_dense();
    const bool fills = writes && covers && (facts.overwrites || handle.schema().arguments()[argument].is_out());
    if (tape_.values[buffer.value].blank && reads_bytes && !fills) tape_.fix(buffer);
    if (facts.changes_shape) just_written_.push_back(index);
    if (writes && !std::ranges::count(targets, index, &std::pair<int, at::Tensor>::first))
      targets.emplace_back(index, tensor);
    const bool writes_fixed = writes && tape_.values[buffer.value].fixed();
    op.repeatable &= may_read(tape_.values[buffer.value], in_function) && (tensor.numel() > 0 || !writes) &&
                     !(writes_fixed && (!facts.makes_results || buffer.nbytes > kLargestCopiedState));
    op.call.operands.push_back({position, Shape::of(tensor), tensor.requires_grad(), buffer.value});
    operand_targets.push_back(writes ? index : -1);
    add_shape(op, op.call.operands.back().shape.geometry);
    op.structure = c10::get_hash(op.structure, buffer.value, int(tensor.scalar_type()));
    op.opaque |= tensor.device() != tape_.device && tensor.dim() > 0;
    op.elements += tensor.numel();
    if (op.repeatable) ops::put(op.call.arguments, position, at::Tensor());
  });
  // A lookup can fetch its rows alone.
  if (tape_.account && reads_bytes && name.name != "aten::embedding") op.state_bytes = state_bytes_of(op);
  policy.check_plans(tape_.ops.size(), op);

  // Until it has run, nobody knows whether it makes anything. Those that do not, such as `item`, give these back.
  std::vector<int> new_sources;
  for (auto& operand : op.call.operands) {
    if (!op.repeatable) break;
    Value& value = tape_.values[operand.value];
    if (!std::exchange(value.source, true)) new_sources.push_back(operand.value);
    if (value.fixed() && !value.resident) tape_.fix(tape_.buffers[value.buffer]);
  }
  for (auto& operand : op.call.operands)
    if (op.repeatable && tape_.values[operand.value].fixed()) guard(operand, policy.may_run_again(tape_.ops.size()));
  for (const auto& [index, tensor] : targets) {
    if (is_example_ && !tape_.buffers[index].written && !tape_.buffers[index].ours() &&
        handle.schema().name().starts_with("aten::"))
      backup_.add(tensor), writes::announce(lazy::storage_of(tensor), tape_.buffers[index].watch.get());
    const Value& value = tape_.values[tape_.buffers[index].value];
    if (value.fixed() && value.source && !tape_.buffers[index].emptied) preserve(tape_.buffers[index].value);
  }

  warm_up(call, facts, op.shapes);
  tape_.meter.take_peak();
  const int64_t before = tape_.meter.current();
  // An accelerator's generator cannot be held while a kernel draws, so other passes are kept from drawing instead.
  const bool draws_on_accelerator = facts.random && op.repeatable && op.call.random->generator.device().is_cuda();
  if (!draws_on_accelerator) lock.unlock();
  // A dispatch mode would need the GIL while the generator is locked.
  if (facts.random && op.repeatable && op.call.random->generator.device().is_cpu() && tape_.device.is_cpu() &&
      !op.under_dispatch_mode) {
    op.repeatable = op.call.draw_first(call);
  } else if (const auto needs = facts.multiplies_matrices && !op.opaque
                                    ? pieces::run_head(call, heads_, [&] { return room(); })
                                    : std::nullopt) {
    op.in_pieces = *needs;
  } else {
    call.run();
  }
  if (!draws_on_accelerator) lock.lock();
  if (draws_on_accelerator && !tape_.mover.is_dry()) op.call.note_end_of_draws();
  op.workspace = tape_.meter.take_peak() - before;

  const auto results = ops::results_of(handle, call.stack);
  ops::for_each_tensor(results, [&](const at::Tensor& result, ops::Position) {
    // Efficient attention returns its seed and offset on the CPU. They are kept, and the rest can be recomputed.
    op.repeatable &= is_dense(result) && (result.device() == tape_.device || result.numel() <= 1);
    op.opaque |= !is_dense(result) || (result.device() != tape_.device && result.dim() > 0);
  });
  for (const auto& [index, tensor] : targets)
    op.repeatable &= lazy::storage_of(tensor).nbytes() == tape_.buffers[index].nbytes;
  for (const auto& [index, tensor] : targets) note_write(index, tensor, op.repeatable);
  for (size_t i = 0; i < operand_targets.size(); ++i)
    if (operand_targets[i] >= 0) op.call.operands[i].result = tape_.buffers[operand_targets[i]].value;
  ops::for_each_tensor(results, [&](const at::Tensor& result, ops::Position) { note_result(op, facts, result); });
  op.workspace = std::max<int64_t>(op.workspace, 0) + op.state_bytes;
  int64_t held = op.workspace;
  for (int index : live_) held += tape_.buffers[index].nbytes;
  working_set_ = std::max(working_set_, held);
  op.repeatable &= !targets.empty() || std::ranges::any_of(op.results, [&](int value) {
    return value >= 0 && tape_.buffers[tape_.values[value].buffer].ours();
  });
  for (int index : new_sources) {
    Value& value = tape_.values[index];
    value.source = op.repeatable;
    if (value.fixed() && value.source) fixed_sources_.push_back(index);
    if (value.fixed() && !value.source && !tape_.buffers[value.buffer].slots) tape_.drop(index);
  }
  if (op.repeatable && op.under_dispatch_mode && !facts.leaves_uninitialized && !results.empty() &&
      results[0].isTensor())
    tape_.take_digest(op, results[0].toTensor());
  if (!op.repeatable) op.call.arguments.clear();
  tape_.ops.push_back(std::move(op));
}

int Recorder::save(const at::Tensor& tensor) {
  ops::InterceptGuard unrecorded(nullptr);
  for (int index : just_written_) tape_.buffers[index].versions = tape_.buffers[index].count_versions();
  if (!is_dense(tensor) || !tape_.find(tensor) || !tape_.find(tensor)->ours()) return -1;
  const int index = see(tensor, false);
  Buffer& buffer = tape_.buffers[index];
  ++buffer.slots;
  // A node on another stream would not wait for a recomputation.
  if (current_stream(tape_.device) != tape_.stream || tape_.values[buffer.value].blank) tape_.fix(buffer);
  policy.consider(buffer.value, lazy::storage_of(tensor));
  return index;
}

c10::Storage Recorder::unpack_in_forward(int index) {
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
  if (std::exchange(buffer.released, -1) >= 0) live_.push_back(index), tape_.watch(index, lazy::bytes_of(storage));
  return storage;
}

void Recorder::stop() {
  if (stopped()) return;
  std::lock_guard lock(locks::residency);
  intercepting_.reset();
  eager_.reset();
  catch_up();
  policy.allow_leaving(0);
  for (int index : live_) {
    const at::Tensor bytes = lazy::bytes_of(tape_.buffers[index].storage.lock());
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
  // Planning calls autograd's nodes, whose kernels may ask for a mutable address only to read.
  for (Buffer& buffer : tape_.buffers) {
    if (auto storage = buffer.storage.lock(); storage && buffer.watch)
      while_planning_.add(c10::Storage(std::move(storage)));
  }
}

void Recorder::undo() {
  for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
  backup_.restore();
}

}  // namespace memkit::tape
