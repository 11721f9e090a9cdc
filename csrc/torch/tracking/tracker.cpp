#include "torch/tracking/tracker.h"

#include <ATen/SparseTensorImpl.h>

#include "torch/locks.h"

namespace memkit::meter {
namespace {

auto& trackers = *new std::vector<Tracker*>;

// Not `storage()`, which would give a lazy tensor its bytes.
const c10::Storage* storage_of(const at::TensorBase& tensor) {
  if (!tensor.defined()) return nullptr;
  const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage && !storage.sym_nbytes().is_heap_allocated() ? &storage : nullptr;
}

void label_gradient(const at::Tensor& leaf) {
  Tracker::label(leaf.mutable_grad(), {Tracker::owner_of(leaf), kGradients});
}

}  // namespace

Tracker::Tracker() {
  start_watching(*this);
  start_watching_devices(*this);
  if (trackers.empty()) start_following(&label_gradient);
  std::lock_guard lock(locks::watchers);
  trackers.push_back(this);
}

void Tracker::stop() {
  if (!std::exchange(running_, false)) return;
  stop_watching(*this);
  stop_watching_devices(*this);
  {
    std::lock_guard lock(locks::watchers);
    std::erase(trackers, this);
  }
  if (trackers.empty()) stop_following();
}

double Tracker::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

std::vector<std::pair<c10::Device, int64_t>> Tracker::peaks() {
  settle_devices();
  std::lock_guard lock(locks::watchers);
  std::vector<std::pair<c10::Device, int64_t>> result;
  for (const auto& [device, ledger] : ledgers_)
    if (ledger.is_in_use()) result.emplace_back(device, ledger.peak());
  return result;
}

Statement Tracker::statement(c10::Device device) {
  settle_devices();
  std::lock_guard lock(locks::watchers);
  return ledgers_[device].statement();
}

int64_t Tracker::level(c10::Device device) {
  std::lock_guard lock(locks::watchers);
  return ledgers_[device].level();
}

int64_t Tracker::most_reserved(c10::Device device) {
  std::lock_guard lock(locks::watchers);
  // The CPU's allocator has no cache of its own.
  return device.is_cpu() ? ledgers_[device].peak() : ledgers_[device].most_reserved();
}

void Tracker::tick(Clock clock) {
  std::lock_guard lock(locks::watchers);
  for (auto& [device, ledger] : ledgers_) ledger.growth().tick(clock, seconds());
}

std::vector<std::pair<c10::Device, Suspect>> Tracker::suspects() {
  std::lock_guard lock(locks::watchers);
  std::vector<std::pair<c10::Device, Suspect>> result;
  for (auto& [device, ledger] : ledgers_)
    for (const auto& suspect : ledger.growth().suspects()) result.emplace_back(device, suspect);
  return result;
}

std::optional<Origin> Tracker::origin_of(const at::TensorBase& tensor) {
  const auto* storage = storage_of(tensor);
  std::lock_guard lock(locks::watchers);
  return storage ? ledgers_[storage->device()].origin_of(*storage) : std::nullopt;
}

void Tracker::host_refused(const Refusal& refusal) {
  std::lock_guard lock(locks::watchers);
  refused(c10::kCPU, refusal);
}

void Tracker::label(const at::TensorBase& tensor, Label label) {
  if (const auto* storage = storage_of(tensor)) {
    std::lock_guard lock(locks::watchers);
    for (auto* tracker : trackers) tracker->ledgers_[storage->device()].label(*storage, label);
  } else if (const auto* sparse = dynamic_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl())) {
    for (const auto& part : {sparse->indices(), sparse->values()}) Tracker::label(part, label);
  }
}

void Tracker::label_weight(const at::TensorBase& tensor, Owner owner) {
  label(tensor, {owner, kWeights});
  if (auto* autograd = tensor.unsafeGetTensorImpl()->autograd_meta()) label(autograd->grad(), {owner, kGradients});
}

Owner Tracker::owner_of(const at::TensorBase& tensor) {
  const auto* storage = storage_of(tensor);
  std::lock_guard lock(locks::watchers);
  return storage && !trackers.empty() ? trackers.front()->ledgers_[storage->device()].owner_of(*storage) : 0;
}

void Tracker::allocated(const void* block, size_t nbytes) {
  std::lock_guard lock(locks::watchers);
  allocated(c10::kCPU, block, nbytes);
}

void Tracker::freed(const void* block, size_t nbytes) {
  std::lock_guard lock(locks::watchers);
  freed(c10::kCPU, block, nbytes);
}

void Tracker::allocated(c10::Device device, const void* block, int64_t nbytes) {
  ledgers_[device].allocated(block, nbytes, seconds());
}

void Tracker::grew(c10::Device device, const void* block, int64_t nbytes) { ledgers_[device].grew(block, nbytes); }

void Tracker::freed(c10::Device device, const void* block, int64_t nbytes) {
  ledgers_[device].freed(block, nbytes, seconds());
}

void Tracker::reserved(c10::Device device, int64_t change) { ledgers_[device].reserved(change); }

void Tracker::refused(c10::Device device, const Refusal& refusal) { ledgers_[device].refused(refusal); }

}  // namespace memkit::meter
