#include "torch/tape/tape.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <set>

#include "torch/compat.h"
#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/tensor.h"
#include "torch/modes.h"
#include "torch/pool/lock.h"
#include "torch/pool/pool.h"
#include "torch/pool/scope.h"

namespace memkit::tape {

c10::Storage copy_of(const c10::Storage& storage) {
  ops::InterceptGuard unrecorded(nullptr);
  ModesGuard eager({});
  if (!storage.device().is_cpu() || lazy::is_offloaded(lazy::bytes_of(storage)) || !lazy::misalignment_of(storage))
    return lazy::storage_of(lazy::bytes_of(storage).clone());
  auto copy = lazy::allocate(storage.nbytes(), c10::kCPU, nullptr, lazy::misalignment_of(storage));
  lazy::copy_bytes({storage}, {copy}, {0, storage.nbytes()});
  return copy;
}

void Buffer::add_counter(const at::Tensor& alias) {
  const auto& counter = alias.unsafeGetTensorImpl()->version_counter();
  if (!counter.enabled()) return;
  counters.push_back(counter);
  versions += counter.current_version();
}

int64_t Buffer::count_versions() const {
  int64_t sum = 0;
  for (const auto& counter : counters) sum += counter.current_version();
  return sum;
}

Tape::Tape(c10::Device device, int64_t budget, std::string folder, std::shared_ptr<pool::Account> account)
    : device(device),
      stream(current_stream(device)),
      first_node(at::sequence_number::peek()),
      budget(budget),
      account(std::move(account)),
      mover(device, std::move(folder)),
      meter(device, meter::Meter::kOwnThread) {}

Tape::~Tape() {
  std::lock_guard lock(locks::residency);
  for (auto& buffer : buffers) buffer.watch.reset();
  try {
    mover.allow_leaving(0);
    for (size_t value = 0; value < values.size(); ++value) drop(value);
  } catch (const c10::Error&) {
    // The device has shut down.
  }
}

Buffer* Tape::find(const at::Tensor& tensor) {
  auto found = buffer_of.find(lazy::storage_of(tensor).unsafeGetStorageImpl());
  return found == buffer_of.end() ? nullptr : &buffers[found->second];
}

// The weak reference keeps the address, and so the key, from being reused.
int Tape::add_buffer(const c10::Storage& storage, int born) {
  buffers.push_back({storage.getWeakStorageImpl(), storage.nbytes(), storage.device() == device ? born : -1});
  return buffer_of[storage.unsafeGetStorageImpl()] = buffers.size() - 1;
}

int Tape::add_value(int buffer, int producer) {
  values.push_back({{}, buffer, buffers[buffer].nbytes, producer});
  return buffers[buffer].value = values.size() - 1;
}

void Tape::hold(int index, c10::Storage storage) {
  Value& value = values[index];
  const Buffer& buffer = buffers[value.buffer];
  if (buffer.ours() && !buffer.emptied) held_bytes += (int64_t(bool(storage)) - bool(value.resident)) * buffer.nbytes;
  if (storage.unsafeGetStorageImpl() == value.resident.unsafeGetStorageImpl()) return;
  pool::count_tape_holds(value.resident, -1);
  pool::count_tape_holds(storage, +1);
  mover.release(value);
  value.resident = std::move(storage);
}

void Tape::drop(int value) { hold(value, {}); }

void Tape::leave_to_pool(const std::vector<int>& indices) {
  if (indices.empty()) return;
  pool::Lock lock;
  for (size_t index : indices) {
    const auto cell = index < buffers.size() ? pool::cell_of(c10::Storage(buffers[index].storage.lock())) : nullptr;
    if (!cell || !std::exchange(cell->is_metered, false)) continue;
    meter::Meter::forget(device, cell.get(), cell->size);
    buffers[index].is_left_to_pool = true;
  }
}

void Tape::offload(int index) {
  Value& value = values[index];
  pool::Lock lock;
  const auto cell = pool::cell_of(value.resident);
  if (cell && !cell->has_address_out()) {
    if (cell->buffer.is_dirty) cell->account->mover().write_back(cell->buffer);
    value.home = cell->buffer.home;
    return;
  }
  value.owner = stream;
  mover.write_back(value);
}

void Tape::prefetch(int index) {
  Value& value = values[index];
  if (value.resident || !value.home.value) return;
  if (account && !account->is_closed()) {
    pool::Lock lock;
    hold(index, account->new_storage(value.home.value->nbytes, value.home));
    const auto cell = pool::cell_of(value.resident);
    meter::Meter::count(device, cell.get(), cell->size);
    cell->is_metered = true;
    return account->prefetch(cell);
  }
  mover.allocate(value, value.home.value->nbytes);
  held_bytes += value.resident.nbytes();
  auto forget_a_failed_fetch = c10::make_scope_exit([&] { drop(index); });
  mover.fetch(value, /*urgent=*/false);
  forget_a_failed_fetch.release();
}

void Tape::fix(Buffer& buffer) {
  Value& value = values[buffer.value];
  value.producer = -1;
  value.blank = false;
  if (!value.resident && (value.source || buffer.slots)) hold(buffer.value, buffer.storage.lock());
}

bool Tape::program_holds(const Buffer& buffer) const {
  const auto& held = values[buffer.value].resident;
  if (held.unsafeGetStorageImpl() == buffer.storage._unsafe_get_target()) return compat::has_other_owners(held);
  return !buffer.storage.expired();
}

bool Tape::is_stale(int index) const {
  const Value& value = values[index];
  const Buffer& buffer = buffers[value.buffer];
  if (value.snapshot) return false;
  if (!value.fixed() && value.resident.unsafeGetStorageImpl() == buffer.storage._unsafe_get_target() &&
      buffer.is_touched())
    return true;
  if (value.lost || (value.resident && value.resident.nbytes() < value.nbytes)) return true;
  return buffer.value == index && !buffer.emptied && buffer.count_versions() != buffer.versions;
}

void Tape::take_library_workspace() const {
  if (multiplies_matrices) pool::take_library_workspace(device, mover.is_dry());
}

void Tape::run(int position, std::vector<c10::Storage> inputs, const std::function<void(int, c10::Storage)>& receive) {
  const Op& op = ops[position];
  const auto& operands = op.call.operands;
  c10::StreamGuard on_its_stream(stream);
  std::optional<pool::Scope> charged;
  if (account) charged.emplace(account);
  writes::Pause only_read;  // A GPU's kernel may ask for a mutable address, which would make a needless snapshot.
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!values[operands[i].value].fixed()) {
      if (operands[i].result >= 0) drop(operands[i].value);
      continue;
    }
    if (!device.is_cpu()) only_read.add(inputs[i]);
    check_input(op, operands[i], inputs[i]);
    if (operands[i].result >= 0) inputs[i] = copy_of(inputs[i]);
  }
  auto results = run_as_before(op, inputs);
  // An operator that has read no cell has not passed the pool.
  if (pool::Lock lock; account)
    for (auto& result : results) result = account->make_cell_of_result(std::move(result));
  auto give = [&](int index, const c10::Storage& storage) {
    if (index < 0 || values[index].fixed()) return;
    Buffer& buffer = buffers[values[index].buffer];
    TORCH_CHECK(storage.nbytes() == values[index].nbytes, "auto_checkpoint ran ", op.call.op.operator_name(),
                " again, and its result had ", storage.nbytes(), " bytes instead of ", values[index].nbytes, ".");
    if (buffer.value == index && buffer.count_versions() != buffer.versions) {
      buffer.rewritten = true;
      buffer.versions = buffer.count_versions();
    }
    receive(index, storage);
  };
  for (size_t i = 0; i < operands.size(); ++i) give(operands[i].result, inputs[i]);
  for (size_t i = 0; i < results.size(); ++i) give(op.results[i], lazy::storage_of(results[i]));
}

c10::Storage Tape::obtain(int wanted, bool cache) {
  auto arrived = [&](Value& value) {
    if (value.snapshot) return value.snapshot->bytes();
    mover.use(value, stream);
    return value.resident;
  };
  if (values[wanted].resident && !is_stale(wanted)) return arrived(values[wanted]);
  // Its own references, because an allocation on the way may make the tape drop what it holds.
  std::map<int, c10::Storage> have;
  std::map<int, int> last_read;
  std::set<int> needed;
  for (std::vector<int> open{wanted}; !open.empty();) {
    const int index = open.back();
    open.pop_back();
    Value& value = values[index];
    if (have.contains(index)) continue;
    if (!value.fixed() && is_stale(index)) drop(index);
    if (value.fixed() || value.resident) {
      have[index] = arrived(value);
    } else if (needed.insert(value.producer).second) {
      for (const auto& operand : ops[value.producer].call.operands) {
        open.push_back(operand.value);
        last_read[operand.value] = std::max(last_read[operand.value], value.producer);
      }
    }
  }
  for (int position : needed) {
    std::vector<c10::Storage> inputs;
    for (const auto& operand : ops[position].call.operands) inputs.push_back(have.at(operand.value));
    for (const auto& operand : ops[position].call.operands)
      if (last_read[operand.value] == position) have.erase(operand.value);
    run(position, std::move(inputs), [&](int index, c10::Storage storage) {
      const Buffer& buffer = buffers[values[index].buffer];
      if (cache && buffer.slots && buffer.value == index && !values[index].resident) hold(index, storage);
      if (index == wanted || last_read.contains(index)) have[index] = std::move(storage);
    });
  }
  return have.at(wanted);
}

c10::Storage Tape::saved(int index) {
  if (auto original = buffers[index].storage.lock()) return c10::Storage(std::move(original));
  return obtain(buffers[index].value);
}

}  // namespace memkit::tape
