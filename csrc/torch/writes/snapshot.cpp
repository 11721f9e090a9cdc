#include "torch/writes/snapshot.h"

#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/tensor.h"

namespace memkit::writes {
namespace {

// A storage that starts `offset` bytes after `other`, or before it.
c10::Storage shifted(const c10::Storage& other, int64_t offset, size_t nbytes) {
  auto* start = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(other.data()) + offset);
  return {c10::Storage::use_byte_size_t{}, nbytes,
          c10::InefficientStdFunctionContext::makeDataPtr(start, [other](void*) {}, other.device())};
}

}  // namespace

Snapshot::Snapshot(const c10::Storage& storage, Range range, const std::string& folder)
    : device_(storage.device()), nbytes_(storage.nbytes()), range_(range) {
  // An offloaded weight has no address, so it is read by an operator.
  auto whole = lazy::bytes_of(storage);
  const auto* lazy = lazy::LazyStorage::of(whole);
  range_.begin -= range_.begin % lazy::kAlignment;
  misalignment_ = lazy ? lazy->misalignment() : lazy::misalignment_of(storage);
  ops::BareKernels bare;
  const bool is_small = range_.size() <= kLargestOnDevice;
  part_ = is_small || lazy ? blank_part() : shifted(storage, range_.begin, range_.size());
  if (is_small || lazy) {
    c10::impl::ForceDispatchKeyGuard lazy_tensors_are_seen(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                                           c10::default_excluded_set);
    lazy::bytes_of(part_).copy_(whole.narrow(0, range_.begin, range_.size()));
  }
  if (is_small) return;
  const auto stream = current_stream(device_);
  const auto part = std::exchange(part_, {});
  tiers::Engine::of(device_).store(away_, part, {tiers::Transfer::end_of(stream)}, folder).order_before(stream);
}

c10::Storage Snapshot::blank_part() const { return lazy::allocate(range_.size(), device_, nullptr, misalignment_); }

c10::Storage Snapshot::bytes() const {
  auto part = part_;
  if (!part) {
    const auto stream = current_stream(device_);
    part = blank_part();
    tiers::Engine::of(device_).fetch(away_, part, {tiers::Transfer::end_of(stream)}, true).order_before(stream);
  }
  return range_.size() == nbytes_ ? part : shifted(part, -int64_t(range_.begin), nbytes_);
}

void Backup::add(const at::Tensor& tensor) {
  Item& item = items_.emplace_back(lazy::storage_of(tensor));
  auto copy = [&item] {
    ops::InterceptGuard unrecorded(nullptr);
    item.before = lazy::bytes_of(item.storage).to(c10::kCPU, /*non_blocking=*/false, /*copy=*/true);
  };
  // Others may have the address of anything but a weight already.
  if (!tensor.requires_grad() && !lazy::is_offloaded(tensor) && item.storage.nbytes() <= 1 << 20) return copy();
  item.watch.emplace(item.storage, copy, kTorchHasHook && !lazy::is_offloaded(tensor));
}

void Backup::restore() {
  for (; !items_.empty(); items_.pop_back()) {
    Item& item = items_.back();
    item.watch.reset();
    if (!item.before.defined()) continue;
    // A storage that has grown keeps its size, which does no harm. One that was emptied grows again.
    auto bytes = lazy::bytes_of(item.storage).resize_(item.before.sizes());
    if (!bytes.to(c10::kCPU).equal(item.before)) bytes.copy_(item.before);
  }
}

}  // namespace memkit::writes
