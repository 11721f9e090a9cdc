#include "torch/meter/tracker.h"

#include "torch/meter/leaf_mutex.h"

namespace memkit::meter {
namespace {

auto& trackers = *new std::vector<Tracker*>;

// The usual accessors would give a lazy tensor its bytes, and copy a copy-on-write one.
c10::StorageImpl* storage_with_bytes(const at::TensorBase& tensor) {
  auto* storage = tensor.defined() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() : nullptr;
  return storage && storage->_mutable_data_ptr_no_checks().get() && !storage->sym_nbytes().is_heap_allocated()
             ? storage
             : nullptr;
}

void label_gradient(const at::Tensor& leaf) {
  Tracker::label(leaf.mutable_grad(), {Tracker::owner_of(leaf), kGradients}, false);
}

}  // namespace

Tracker::Tracker() {
  start_watching(*this);
  start_watching_devices(*this);
  if (trackers.empty()) start_following(&label_gradient);
  std::lock_guard lock(leaf_mutex());
  trackers.push_back(this);
}

void Tracker::stop() {
  if (!std::exchange(running_, false)) return;
  stop_watching(*this);
  stop_watching_devices(*this);
  {
    std::lock_guard lock(leaf_mutex());
    std::erase(trackers, this);
  }
  if (trackers.empty()) stop_following();
}

double Tracker::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

std::vector<std::pair<c10::Device, int64_t>> Tracker::peaks() {
  settle_devices();
  std::lock_guard lock(leaf_mutex());
  std::vector<std::pair<c10::Device, int64_t>> result;
  for (const auto& [device, ledger] : ledgers_)
    if (ledger.has_allocated()) result.emplace_back(device, ledger.peak());
  return result;
}

Statement Tracker::statement(c10::Device device) {
  settle_devices();
  std::lock_guard lock(leaf_mutex());
  return ledgers_[device].statement();
}

void Tracker::label(const at::TensorBase& tensor, Label label, bool replace) {
  auto* storage = storage_with_bytes(tensor);
  if (!storage) return;
  std::lock_guard lock(leaf_mutex());
  for (auto* tracker : trackers)
    tracker->ledgers_[storage->device()].label(storage->_mutable_data_ptr_no_checks().get(), storage->nbytes(), label,
                                               replace);
}

Owner Tracker::owner_of(const at::TensorBase& tensor) {
  auto* storage = storage_with_bytes(tensor);
  std::lock_guard lock(leaf_mutex());
  if (!storage || trackers.empty()) return 0;
  return trackers.front()->ledgers_[storage->device()].owner_of(storage->_mutable_data_ptr_no_checks().get());
}

void Tracker::allocated(const void* block, size_t nbytes) {
  std::lock_guard lock(leaf_mutex());
  allocated(c10::kCPU, block, nbytes);
}

void Tracker::freed(const void* block, size_t nbytes) {
  std::lock_guard lock(leaf_mutex());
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
