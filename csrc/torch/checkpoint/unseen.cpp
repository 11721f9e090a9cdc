// The recorder's watch on what the dispatcher does not show: kernels that write through a raw pointer, and owners that
// empty a storage. Wherever one may have, the value is fixed, which means that it is held and never made again.
#include "torch/checkpoint/recorder.h"

namespace memkit::checkpoint {
namespace {

// Storages are emptied right after their last use, so only the latest need watching.
constexpr size_t kWatchedSources = 32;

size_t digest_of(const c10::Storage& storage) {
  return std::hash<std::string_view>()({static_cast<const char*>(storage.data()), storage.nbytes()});
}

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
  tape_.values[old].lost = tape_.values[old].fixed();
  tape_.drop(old);
  buffer.nbytes = buffer.storage.lock()->nbytes();
  buffer.versions = buffer.count_versions();
  tape_.add_value(index, -1);
  tape_.fix(buffer);
}

int Recorder::see(const at::Tensor& tensor, bool in_function) {
  const auto& storage = lazy::storage_of(tensor);
  if (!tape_.find(tensor)) {
    tape_.add_value(tape_.add_buffer(storage, -1), -1);
    tape_.buffers.back().add_counter(tensor);
  }
  Buffer& buffer = *tape_.find(tensor);
  const int index = &buffer - tape_.buffers.data();
  buffer.differentiable |= tensor.requires_grad();
  if (buffer.emptied) return index;
  const Value& value = tape_.values[buffer.value];
  // NumPy's alias of a tensor can write at any time, and shows as a storage that cannot be resized.
  if (buffer.count_versions() != buffer.versions || storage.nbytes() != buffer.nbytes ||
      (!value.fixed() && (!storage.resizable() || (value.digest && *value.digest != digest_of(storage)))))
    overwritten_unseen(index);
  seal(tape_.values[buffer.value], in_function);
  return index;
}

// What a custom Function touches is checked at its next use. On an accelerator that would make the host wait.
void Recorder::seal(Value& value, bool in_function) {
  Buffer& buffer = tape_.buffers[value.buffer];
  if (!in_function || value.fixed() || value.blank) {
    value.digest.reset();
  } else if (!tape_.device.is_cpu()) {
    tape_.fix(buffer);
  } else if (!value.digest) {
    value.digest = digest_of(buffer.storage.lock());
  }
}

// A fixed value is read again as it then is, so nothing unseen may be about to write it.
bool Recorder::may_read(const Value& value, bool in_function) const {
  const Buffer& buffer = tape_.buffers[value.buffer];
  if (!value.fixed()) return true;
  if (buffer.ours() && !buffer.storage.lock()->resizable()) return false;
  return !in_function || buffer.differentiable;
}

}  // namespace memkit::checkpoint
