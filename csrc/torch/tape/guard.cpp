// Running an operator again reads what the forward pass read, or raises.
//
// A watch on each storage fires before it is written. A value that can be made again is then dropped, and one that
// cannot is copied. Where anyone may have had an address all along, a digest stands behind the watch.
// Another stands behind each result that came through a dispatch mode.
#include "torch/lazy/tensor.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/pool/lease.h"
#include "torch/tape/tape.h"

namespace memkit::tape {
namespace {

constexpr const char* kAdvice = "Change weights and inputs only after backward(), or pass a copy.";

// Whether nobody can write the storage without the pool announcing it.
bool is_private_cell(const c10::Storage& storage) {
  const auto cell = pool::cell_of(storage);
  return cell && !cell->has_address_out();
}

writes::Digest digest_of(const c10::Storage& storage, Range range) {
  const pool::Lease lease({{pool::cell_of(storage)}});
  return {storage, range};
}

bool matches(const writes::Digest& digest, const c10::Storage& storage, at::Tensor& differed) {
  const pool::Lease lease({{pool::cell_of(storage)}});
  return storage.nbytes() >= digest.range().end && digest.matches(storage, differed);
}

}  // namespace

void Tape::watch(int index, const at::Tensor& alias) {
  // Without torch's hook a watch alters the storage, which is safe only while every kernel passes the recorder.
  const bool hooks = !lazy::is_offloaded(alias) && (writes::kTorchHasHook || buffers[index].ours());
  buffers[index].watch.reset();
  buffers[index].watch =
      std::make_unique<writes::Watch>(lazy::storage_of(alias), [this, index] { before_write(index); }, hooks);
}

void Tape::before_write(int index) {
  Buffer& buffer = buffers[index];
  Value& value = values[buffer.value];
  touched.push_back(index);
  // A Function's kernels have ended when it returns. Anyone else may keep the address.
  buffer.exposed |= buffer.ours() && !in_custom_function();
  if (buffer.slots) buffer.as_written = c10::Storage(buffer.storage.lock());
  if (value.fixed() && value.source && !buffer.emptied && will_read(buffer.value)) take_snapshot(value);
}

void Tape::take_snapshot(Value& value) try {
  if (mover.is_dry() || value.snapshot || !value.resident || value.resident.device() != device) return;
  const size_t nbytes = value.resident.nbytes();
  if (value.read.end <= nbytes) value.snapshot.emplace(value.resident, value.read, mover.folder());
} catch (const std::system_error&) {
  // No room on the disk. The writer must not fail for that, and reading the value will raise.
}

int64_t Tape::room_for_snapshots() const {
  if (device.is_cpu() || !writes::kTorchHasHook) return 0;
  int64_t total = 0;
  for (const Value& value : values) {
    if (!value.fixed() || !value.source || value.snapshot || !value.resident || value.resident.device() != device)
      continue;
    if (value.read.size() <= writes::Snapshot::kLargestOnDevice && !lazy::is_offloaded(lazy::bytes_of(value.resident)))
      total += value.read.size();
  }
  return total;
}

void Tape::take_digest(Operand& operand, bool may_have_changed) {
  Value& value = values[operand.value];
  const Range range = operand.shape.geometry.footprint();
  if (mover.is_dry() || operand.digest || value.snapshot || !value.resident || value.resident.nbytes() < range.end ||
      is_private_cell(value.resident))
    return;
  if (may_have_changed || !value.latest_digest || value.latest_digest->range() != range)
    value.latest_digest = digest_of(value.resident, range);
  operand.digest = value.latest_digest;
}

void Tape::check_input(const Op& op, const Operand& operand, const c10::Storage& bytes) {
  if (mover.is_dry()) return;
  const Value& value = values[operand.value];
  const Buffer& buffer = buffers[value.buffer];
  const bool in_doubt = value.in_doubt || (buffer.value == operand.value && buffer.is_touched() && !buffer.emptied);
  TORCH_CHECK(!is_stale(operand.value) &&
                  (operand.digest ? matches(*operand.digest, bytes, digests_differed_) : value.snapshot || !in_doubt),
              "auto_checkpoint cannot run ", op.call.op.operator_name(), " again: its input of shape ",
              c10::IntArrayRef(operand.shape.geometry.sizes),
              " has been modified by an inplace operation, or freed, since the forward pass read it. ", kAdvice);
}

void Tape::take_digest(Op& op, const at::Tensor& first_result) const {
  if (mover.is_dry() || !is_dense(first_result) || !first_result.is_non_overlapping_and_dense()) return;
  meter::Meter::leave_out(
      device, [&] { op.digest = digest_of(lazy::storage_of(first_result), Geometry::of(first_result).footprint()); });
}

std::vector<at::Tensor> Tape::run_as_before(const Op& op, c10::ArrayRef<c10::Storage> inputs) {
  std::optional<ops::WithoutDispatchModes> unseen;
  if (ops::is_under_dispatch_mode() && !op.under_dispatch_mode) {
    // A mode that came later sees the work, so that it can count it, but the result is not taken from it.
    if (!op.call.random &&
        std::ranges::all_of(op.call.operands, [](const Operand& operand) { return operand.result < 0; }))
      op.call.run_on(inputs);
    unseen.emplace();
  }
  auto results = op.call.run_on(inputs);
  if (!op.digest) return results;
  bool is_same = false;
  meter::Meter::leave_out(device,
                          [&] { is_same = matches(*op.digest, lazy::storage_of(results[0]), digests_differed_); });
  TORCH_CHECK(is_same, "auto_checkpoint cannot run ", op.call.op.operator_name(),
              " again: a dispatch mode changed its result in the forward pass, and does not do the same now. Keep the "
              "mode on through backward(), and let it draw no random numbers.");
  return results;
}

void Tape::check_digests() {
  const auto differed = std::exchange(digests_differed_, {});
  TORCH_CHECK(
      !differed.defined() || !differed.item<bool>(),
      "auto_checkpoint ran operators again on an input that has been modified by an inplace operation since "
      "the forward pass read it, or without a dispatch mode that changed them, so this pass's gradients are wrong. ",
      kAdvice);
}

}  // namespace memkit::tape
