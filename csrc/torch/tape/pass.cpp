#include "torch/tape/pass.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

namespace memkit::tape {
namespace {

c10::Storage zeroed(size_t nbytes, c10::Device device) {
  return at::zeros({int64_t(nbytes)}, at::TensorOptions(c10::kByte).device(device)).storage();
}

std::vector<int> final_values(const Tape& tape, bool (*is_wanted)(const Value&, const Buffer&)) {
  std::lock_guard lock(locks::residency);
  std::vector<int> found;
  for (const Buffer& buffer : tape.buffers) {
    const Value& value = tape.values[buffer.value];
    if (!value.fixed() && !tape.is_stale(buffer.value) && is_wanted(value, buffer)) found.push_back(buffer.value);
  }
  return found;
}

}  // namespace

Pass::Pass(c10::Device device, int64_t budget, std::vector<std::shared_ptr<ForwardPlan>> plans, bool is_example,
           pieces::Heads heads, std::shared_ptr<pool::Account> account)
    : tape(device, budget, heads.folder, std::move(account)) {
  tape.will_read = [this](int value) { return will_read(value); };
  recorder.emplace(tape, std::move(plans), is_example, std::move(heads));
}

size_t Pass::signature(bool sizes) const {
  size_t hash = 0;
  const int64_t first_node = tape.first_node;
  for (const Op& op : tape.ops)
    hash = c10::get_hash(hash, op.structure, sizes * op.shapes, op.node - first_node, op.after_emptying, op.opaque,
                         op.in_pieces.held > 0, sizes * op.in_pieces.workspace, op.moved_out);
  for (const Value& value : tape.values) hash = c10::get_hash(hash, value.producer, value.source);
  for (const Buffer& buffer : tape.buffers)
    hash = c10::get_hash(hash, buffer.born, sizes && buffer.ours() ? buffer.nbytes : 0, buffer.released);
  for (const SavedSlot& slot : tape.slots) hash = c10::get_hash(hash, slot.buffer, slot.node - first_node, slot.alive);
  return hash;
}

std::vector<int64_t> Pass::sizes() const {
  std::vector<int64_t> all;
  for (const Buffer& buffer : tape.buffers) all.push_back(buffer.ours() ? buffer.nbytes : 0);
  for (const Op& op : tape.ops)
    all.insert(all.end(), {int64_t(op.elements), op.in_pieces.workspace, op.in_pieces.held});
  return all;
}

std::vector<int> Pass::resident_values() const {
  return final_values(tape,
                      [](const Value& value, const Buffer& buffer) { return value.resident || buffer.is_intact(); });
}

std::vector<int> Pass::offloaded_values() const {
  return final_values(tape, [](const Value& value, const Buffer&) { return bool(value.home.value); });
}

bool Pass::will_read(int value) const {
  if (!schedule_) return true;
  // A second backward pass starts from nothing, unless this one drops nothing.
  if (keeps_graph_) return std::ranges::any_of(schedule_->stops, [](const auto& stop) { return !stop.drops.empty(); });
  // Before the backward pass, another plan may yet be chosen.
  if (graph_task_ < 0) return !last_stop_to_read_.empty();
  const auto found = last_stop_to_read_.find(value);
  return found != last_stop_to_read_.end() && found->second >= stop_ + arrived_;
}

std::vector<int> Pass::buffers_held_by_program() {
  std::lock_guard lock(locks::residency);
  tape.saved_objects.release_dropped();
  std::vector<int> held;
  for (size_t index = 0; index < tape.buffers.size(); ++index) {
    const Buffer& buffer = tape.buffers[index];
    if (buffer.ours() && buffer.released < 0 && tape.program_holds(buffer)) held.push_back(index);
  }
  return held;
}

std::optional<int64_t> Pass::move_logits_out() {
  std::lock_guard lock(locks::residency);
  std::optional<int64_t> smallest;
  for (Op& op : tape.ops) {
    const auto more = op.in_pieces.held ? op.in_pieces.move_out() : std::nullopt;
    if (!more) continue;
    smallest = std::min(op.in_pieces.held, smallest.value_or(INT64_MAX));
    op.in_pieces = {op.in_pieces.workspace + *more};
    op.moved_out = true;
  }
  return smallest;
}

std::shared_ptr<Readings> Pass::follow(std::shared_ptr<const Schedule> schedule) {
  std::lock_guard lock(locks::residency);
  std::vector<bool> kept(tape.values.size());
  for (int value : schedule->kept) kept.at(value) = true;
  for (size_t index = 0; index < kept.size(); ++index) {
    const Value& value = tape.values[index];
    if (value.fixed()) continue;
    if (!kept[index]) tape.drop(index);
    if (kept[index] && !value.resident) tape.hold(index, tape.buffers[value.buffer].storage.lock());
  }
  stop_of_slot_.assign(tape.slots.size(), -1);
  for (size_t stop = 0; stop < schedule->stops.size(); ++stop)
    for (int slot : schedule->stops[stop].slots) stop_of_slot_.at(slot) = stop;
  last_stop_to_read_.clear();
  for (size_t stop = 0; stop < schedule->stops.size(); ++stop) {
    for (const auto& action : schedule->stops[stop].actions) {
      if (action.verb != Schedule::kRun) continue;
      for (auto& operand : tape.ops.at(action.subject).call.operands) {
        const Value& value = tape.values[operand.value];
        if (!value.fixed()) continue;
        last_stop_to_read_[operand.value] = stop;
        // The forward pass followed a plan that did not run this again.
        const Buffer& buffer = tape.buffers[value.buffer];
        if (tape.may_be_written_unseen(buffer) && !value.in_doubt && !buffer.is_touched())
          tape.take_digest(operand, false);
      }
    }
  }
  finished_.clear();
  for (const SavedSlot& slot : tape.slots) finished_.push_back(!slot.alive);
  schedule_ = std::move(schedule);
  stop_ = 0;
  arrived_ = false;
  return readings_ = std::make_shared<Readings>();
}

size_t Pass::stand_in_for(const std::vector<int>& slots, const std::optional<at::Tensor>& zeros) {
  std::lock_guard lock(locks::residency);
  stand_ins_.clear();
  for (int index : slots) {
    const SavedSlot& slot = tape.slots.at(index);
    const Buffer& buffer = tape.buffers[slot.buffer];
    const Value& value = tape.values[buffer.value];
    auto& stand_in = stand_ins_[slot.buffer];
    if (slot.fractional && zeros && zeros->nbytes() >= buffer.nbytes) stand_in = zeros->storage();
    if (!stand_in && !buffer.emptied) stand_in = value.resident ? value.resident : c10::Storage(buffer.storage.lock());
    // Integers may be indices or lengths, which kernels trust.
    if (!stand_in)
      stand_in = slot.fractional || buffer.emptied ? zeroed(buffer.nbytes, tape.device) : tape.obtain(buffer.value);
  }
  size_t nbytes = 0;
  for (const auto& [index, stand_in] : stand_ins_)
    if (!zeros || stand_in.unsafeGetStorageImpl() != lazy::storage_of(*zeros).unsafeGetStorageImpl())
      nbytes += stand_in.nbytes();
  return nbytes;
}

void Pass::close() {
  std::lock_guard lock(locks::residency);
  stand_ins_.clear();
  if (!recorder) return;
  recorder->stop();
  recorder->undo();
  recorder.reset();
  tape.meter.take_peak();
}

void Pass::perform(const Schedule::Action& action) {
  c10::StreamGuard on_its_stream(tape.stream);
  if (action.verb == Schedule::kOffload) {
    tape.hold(action.subject, tape.obtain(action.subject));
    tape.offload(action.subject);
  } else if (action.verb == Schedule::kFetch) {
    tape.prefetch(action.subject);
  } else {
    const auto& operands = tape.ops[action.subject].call.operands;
    std::vector<c10::Storage> inputs;
    for (const auto& operand : operands) inputs.push_back(tape.obtain(operand.value));
    tape.run(action.subject, std::move(inputs),
             [&](int value, c10::Storage bytes) { tape.hold(value, std::move(bytes)); });
  }
  for (int value : action.drops) tape.drop(value);
}

void Pass::leave_stop() {
  for (int value : schedule_->stops[stop_].drops) tape.drop(value);
  ++stop_;
  arrived_ = false;
}

// Stops that autograd skips are still carried out, since later ones count on what they make.
void Pass::advance_to(int stop) {
  if (stop < stop_ || (stop == stop_ && arrived_)) return;
  const int64_t since_the_last = tape.meter.take_peak();
  while (true) {
    if (!std::exchange(arrived_, true))
      for (const auto& action : schedule_->stops[stop_].actions) perform(action);
    if (stop_ == stop) break;
    leave_stop();
  }
  readings_->rows.push_back({stop, since_the_last, tape.meter.take_peak()});
}

// Memory goes when it would in plain torch: as soon as the node is done with it.
void Pass::finish(int slot) {
  if (!schedule_) return;
  finished_[slot] = true;
  auto is_done = [&](const Schedule::Stop& stop) {
    return (arrived_ || stop.actions.empty()) &&
           std::ranges::all_of(stop.slots, [&](int i) { return bool(finished_[i]); });
  };
  while (size_t(stop_) < schedule_->stops.size() && is_done(schedule_->stops[stop_])) leave_stop();
}

void Pass::notice_backward() {
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0 || recorder) return;
  std::lock_guard one_thread_at_a_time(noticing_);
  const bool keeps_graph = torch::autograd::get_current_graph_task_keep_graph();
  {
    std::lock_guard lock(locks::residency);
    if (!schedule_ || std::exchange(graph_task_, task) == task) return;
    keeps_graph_ = keeps_graph;
    tape.meter.add_this_thread();
  }
  on_backward(keeps_graph);
}

c10::Storage Pass::unpack(int slot) {
  const int index = tape.slots[slot].buffer;
  if (recorder && !recorder->stopped()) return recorder->unpack_in_forward(index);
  if (auto found = stand_ins_.find(index); found != stand_ins_.end()) return found->second;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0 || !schedule_ || recorder) return tape.saved(index);
  const bool keeps_graph = keeps_graph_ = torch::autograd::get_current_graph_task_keep_graph();
  advance_to(stop_of_slot_[slot]);
  auto storage = tape.saved(index);
  if (keeps_graph) finish(slot);
  return storage;
}

Saved::Saved(std::shared_ptr<Pass> pass, const at::Tensor& tensor)
    : pass_(std::move(pass)),
      counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.current_version()) {
  std::lock_guard lock(locks::residency);
  const int buffer = pass_->recorder && !pass_->recorder->stopped() ? pass_->recorder->save(tensor) : -1;
  if (is_dense(tensor)) shape_ = Shape::of(tensor);
  if (buffer < 0) {
    kept_ = is_saved_as_object(tensor) ? tensor : tensor.tensor_data();
    return;
  }
  if (is_saved_as_object(tensor)) object_ = pass_->tape.saved_objects.add(tensor);
  slot_ = pass_->tape.slots.size();
  const bool fractional = tensor.is_floating_point() || tensor.is_complex();
  pass_->tape.slots.push_back({buffer, int64_t(at::sequence_number::peek()) - 1, fractional});
}

Saved::~Saved() {
  if (slot_ < 0) return;
  std::lock_guard lock(locks::residency);
  object_.reset();
  Tape& tape = pass_->tape;
  tape.slots[slot_].alive = false;
  Buffer& buffer = tape.buffers[tape.slots[slot_].buffer];
  const Value& value = tape.values[buffer.value];
  if (--buffer.slots == 0) buffer.as_written = {};
  if (buffer.slots == 0 && value.fixed() && !value.source) tape.drop(buffer.value);
  pass_->finish(slot_);
}

at::Tensor Saved::unpack() {
  // Hooks turn autograd's own check off.
  TORCH_CHECK(counter_.current_version() == version_,
              "one of the variables needed for gradient computation has been modified by an inplace operation: a "
              "tensor of shape ",
              shape_ ? c10::IntArrayRef(shape_->geometry.sizes) : c10::IntArrayRef(), " is at version ",
              counter_.current_version(), "; expected version ", version_, " instead.");
  ops::InterceptGuard unrecorded(nullptr);
  // Batched gradients run the nodes under vmap, which the forward pass did not run under.
  c10::impl::ExcludeDispatchKeyGuard unbatched(c10::DispatchKeySet(
      {c10::DispatchKey::VmapMode, c10::DispatchKey::FuncTorchVmapMode,
       c10::DispatchKey::FuncTorchDynamicLayerFrontMode, c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
  if (slot_ >= 0) pass_->notice_backward();
  std::lock_guard lock(locks::residency);
  pass_->tape.take_library_workspace();
  if (slot_ < 0) {
    const bool measuring = pass_->recorder && pass_->recorder->stopped();
    const size_t nbytes = shape_ ? shape_->geometry.footprint().end : 0;
    return measuring && shape_ && lazy::storage_of(kept_).nbytes() < nbytes
               ? shape_->over(zeroed(nbytes, kept_.device()))
               : kept_;
  }
  auto tensor = shape_->over(pass_->unpack(slot_));
  if (object_ && object_->is_rebound()) return object_->tensor;
  tensor.unsafeGetTensorImpl()->set_version_counter(counter_);
  return tensor;
}

}  // namespace memkit::tape
