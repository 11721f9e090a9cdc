#include "torch/meter/tracker.h"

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
    if (ledger.has_allocated()) result.emplace_back(device, ledger.peak());
  return result;
}

Statement Tracker::statement(c10::Device device) {
  settle_devices();
  std::lock_guard lock(locks::watchers);
  return ledgers_[device].statement();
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

}  // namespace memkit::meter
