// The recorder's watch on what the dispatcher does not show: kernels that write through a raw pointer, and owners that
// empty a storage. Wherever one may have, the value is fixed, which means that it is held and never made again.
#include "torch/tape/recorder.h"

namespace memkit::tape {
namespace {

// Storages are emptied right after their last use, so only the latest need watching.
constexpr size_t kWatchedSources = 32;
constexpr size_t kMostCopiedInputs = 256 << 10;  // Bytes.

}  // namespace

// Such weights come back only for their own part of the backward pass. So nothing that comes later may depend on
// running their readers again, and all that the program holds at this point is fixed.
void Recorder::notice_emptied() {
  auto is_newly_emptied = [&](int index) {
    const Value& value = tape_.values[index];
    const Buffer& buffer = tape_.buffers[value.buffer];
    return value.resident && value.resident.nbytes() == 0 && buffer.nbytes > 0;
  };
  const auto watched = std::min(fixed_sources_.size(), kWatchedSources);
  if (std::none_of(fixed_sources_.end() - watched, fixed_sources_.end(), is_newly_emptied)) return;
  emptied_ = true;
  std::erase_if(fixed_sources_, [&](int index) {
    if (!is_newly_emptied(index)) return false;
    Buffer& buffer = tape_.buffers[tape_.values[index].buffer];
    if (buffer.ours() && !buffer.emptied) tape_.held_bytes -= buffer.nbytes;
    return buffer.emptied = true;
  });
  for (int index : live_)
    if (tape_.program_holds(tape_.buffers[index])) tape_.fix(tape_.buffers[index]);
}

void Recorder::overwritten_unseen(int index) {
  Buffer& buffer = tape_.buffers[index];
  const int old = buffer.value;
  const c10::Storage storage(buffer.storage.lock());
  Value& value = tape_.values[old];
  const bool is_certain = buffer.count_versions() != buffer.versions || storage.nbytes() != buffer.nbytes;
  if (value.fixed() && value.source && !value.snapshot && !is_certain) {
    // The watch fired too late for a copy, and perhaps only for a reader.
    value.in_doubt = true;
    value.latest_digest.reset();
  } else {
    value.lost = value.fixed();
    tape_.drop(old);
    buffer.nbytes = storage.nbytes();
    buffer.versions = buffer.count_versions();
    tape_.add_value(index, -1);
    tape_.fix(buffer);
  }
  buffer.as_written = {};
  tape_.watch(index, lazy::bytes_of(storage));
}

void Recorder::notice_write(int index) {
  const Buffer& buffer = tape_.buffers[index];
  if (buffer.is_touched() && !buffer.emptied && !buffer.storage.expired()) overwritten_unseen(index);
}

int Recorder::see(const at::Tensor& tensor, bool in_function) {
  const auto& storage = lazy::storage_of(tensor);
  if (!tape_.find(tensor)) {
    const int index = tape_.add_buffer(storage, -1);
    tape_.add_value(index, -1);
    tape_.buffers[index].add_counter(tensor);
    tape_.watch(index, tensor);
  }
  Buffer& buffer = *tape_.find(tensor);
  const int index = &buffer - tape_.buffers.data();
  buffer.differentiable |= tensor.requires_grad();
  if (buffer.emptied) return index;
  // NumPy's alias of a tensor shows as a storage that cannot be resized.
  buffer.exposed |= buffer.ours() && !storage.resizable();
  const Value& value = tape_.values[buffer.value];
  if (buffer.count_versions() != buffer.versions || storage.nbytes() != buffer.nbytes || buffer.is_touched() ||
      (buffer.exposed && !value.fixed()) || value.snapshot)
    overwritten_unseen(index);
  distrust(buffer, in_function);
  return index;
}

// Where no watch can tell, whatever a custom Function touches is taken to be written.
void Recorder::distrust(Buffer& buffer, bool in_function) {
  const Value& value = tape_.values[buffer.value];
  if (!in_function || value.fixed() || value.blank || buffer.watch->is_hooked()) return;
  // The pool announces whoever takes a cell's address.
  if (!pool::cell_of(c10::Storage(buffer.storage.lock()))) tape_.fix(buffer);
}

// For the operands that cannot be made again, of an operator that can run again.
void Recorder::guard(Operand& operand, bool will_run_again) {
  Value& value = tape_.values[operand.value];
  const Buffer& buffer = tape_.buffers[value.buffer];
  const bool is_small = buffer.nbytes <= kLargestCopiedState;
  value.read = is_small ? Range{0, buffer.nbytes} : value.read.hull(operand.shape.geometry.footprint());
  if (!value.resident) return;
  // Such as a NumPy array's memory, which its owner writes without asking.
  const bool is_foreign = !value.resident.resizable() && !buffer.differentiable;
  if (is_foreign && buffer.nbytes <= writes::Snapshot::kLargestOnDevice) tape_.take_snapshot(value);
  // Comparing digests on an accelerator makes the host wait, so a few small inputs are copied there instead.
  if (!tape_.device.is_cpu() && !buffer.ours() && !buffer.differentiable && !value.snapshot &&
      buffer.nbytes <= writes::Snapshot::kLargestOnDevice && copied_inputs_ + buffer.nbytes <= kMostCopiedInputs &&
      !lazy::is_offloaded(lazy::bytes_of(value.resident))) {
    copied_inputs_ += buffer.nbytes;
    tape_.take_snapshot(value);
  }
  const bool is_watched = writes::kTorchHasHook && buffer.watch && buffer.watch->is_hooked();
  if (is_foreign || !is_watched || (will_run_again && tape_.may_be_written_unseen(buffer)))
    tape_.take_digest(operand, is_foreign);
}

// A fixed value is read again as it then is, so nothing unseen may be about to write it.
bool Recorder::may_read(const Value& value, bool in_function) const {
  const Buffer& buffer = tape_.buffers[value.buffer];
  if (!value.fixed()) return true;
  if (buffer.exposed) return false;
  return !in_function || buffer.differentiable;
}

}  // namespace memkit::tape
