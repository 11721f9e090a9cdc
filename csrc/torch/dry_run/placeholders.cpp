#include "torch/dry_run/placeholders.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <unordered_map>

#include "core/caching_allocator.h"
#include "torch/locks.h"
#include "torch/meter/device_watch.h"

namespace memkit::dry_run {

const char* const kLeftOverMessage =
    "this tensor is a placeholder from a dry run that has ended, and has no values. Make it again.";

namespace {

constexpr size_t kSmallestMapping = 64 << 10;
const c10::Device kCard(c10::kCUDA, 0);

struct Model {
  CachingAllocator allocator;
  int64_t most_allocated = 0, most_reserved = 0;
  bool has_refused = false;
};

struct Known {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // So that no other can take its address.
  uint8_t flags = 0;
};

// Used under `locks::watchers`.
struct State {
  std::shared_ptr<Model> model;
  std::unordered_map<const c10::StorageImpl*, Known> known;
  size_t known_after_sweep = 0;
}& state = *new State;

template <class Work>
auto with_segments_reported(Work work) {
  const auto before = state.model->allocator.reserved();
  const auto result = work(state.model->allocator);
  meter::modelled::reserved(kCard, state.model->allocator.reserved() - before);
  return result;
}

class Allocation {
 public:
  Allocation(size_t nbytes, c10::Device device) : nbytes_(nbytes), device_(device) {
    if (nbytes < kSmallestMapping) {
      bytes_ = std::memset(c10::alloc_cpu(nbytes), 0, nbytes);
      return;
    }
    bytes_ = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(bytes_ != MAP_FAILED, "a dry run needs addresses for its tensors, and the system refused ", nbytes,
                " bytes of them. Lift `ulimit -v`, or allow overcommit.");
  }
  Allocation(const Allocation&) = delete;

  ~Allocation() {
    if (device_.is_cpu()) {
      meter::report_freed(bytes_);
    } else if (std::lock_guard lock(locks::watchers); model_ && model_ == state.model) {
      model_->allocator.free(block_.address);
      meter::modelled::freed(device_, bytes_, nbytes_, block_.nbytes);
    }
    nbytes_ < kSmallestMapping ? c10::free_cpu(bytes_) : void(munmap(bytes_, nbytes_));
  }

  void* report() {
    device_.is_cpu() ? meter::report_allocated(bytes_, nbytes_) : take_from_card();
    return bytes_;
  }

 private:
  // A request that does not fit is granted all the same, so that the run can tell how much it needs.
  void take_from_card() {
    meter::Payer::tell_this_threads(device_, nbytes_);
    std::lock_guard lock(locks::watchers);
    TORCH_CHECK(model_ = state.model, kLeftOverMessage);
    const auto& allocator = model_->allocator;
    const bool fits = with_segments_reported([&](auto& each) { return each.make_room(nbytes_); });
    if (!fits && !std::exchange(model_->has_refused, true))
      meter::modelled::refused(device_, {int64_t(nbytes_), allocator.allocated(), allocator.reserved(),
                                         allocator.capacity() - allocator.reserved()});
    block_ = with_segments_reported([&](auto& each) { return each.allocate(nbytes_); });
    model_->most_allocated = std::max(model_->most_allocated, allocator.allocated());
    model_->most_reserved = std::max(model_->most_reserved, allocator.reserved());
    meter::modelled::allocated(device_, bytes_, nbytes_, block_.nbytes);
  }

  const size_t nbytes_;
  const c10::Device device_;
  void* bytes_;
  std::shared_ptr<Model> model_;
  CachingAllocator::Block block_{};
};

class PlaceholderAllocator final : public c10::Allocator {
 public:
  explicit PlaceholderAllocator(c10::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) return {nullptr, device_};
    auto allocation = std::make_unique<Allocation>(nbytes, device_);
    void* bytes = allocation->report();
    return {bytes, allocation.release(), [](void* each) { delete static_cast<Allocation*>(each); }, device_};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }

 private:
  const c10::Device device_;
};

void forget_expired() {
  std::erase_if(state.known, [](const auto& item) { return item.second.storage.expired(); });
  state.known_after_sweep = state.known.size();
}

}  // namespace

void begin(int64_t capacity) {
  std::lock_guard lock(locks::watchers);
  state.model = std::make_shared<Model>(Model{CachingAllocator(capacity)});
}

void end() {
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;  // Dropped after the lock, which freeing one takes.
  std::lock_guard lock(locks::watchers);
  state.model = nullptr;
  for (auto& [address, known] : state.known) {
    if (!(known.flags & kBorn)) continue;
    const auto& storage = alive.emplace_back(known.storage.lock());
    if (!storage || (storage->device().is_cpu() && !(known.flags & kMadeUp))) continue;
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(kLeftOverMessage);
    known.flags = kLeftOver;
  }
  std::erase_if(state.known, [](const auto& item) { return !(item.second.flags & kLeftOver); });
}

std::vector<std::pair<uintptr_t, uintptr_t>> made_up_spans() {
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;  // Dropped after the lock, which freeing one takes.
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  std::lock_guard lock(locks::watchers);
  for (const auto& [address, known] : state.known) {
    if (!(known.flags & kMadeUp)) continue;
    const auto& storage = alive.emplace_back(known.storage.lock());
    if (!storage || !storage->device().is_cpu()) continue;
    const auto begin = reinterpret_cast<uintptr_t>(storage->_mutable_data_ptr_no_checks().get());
    if (begin) spans.emplace_back(begin, begin + storage->nbytes());
  }
  return spans;
}

at::Tensor make(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype, c10::Device device) {
  static auto *const host = new PlaceholderAllocator(c10::kCPU), *const card = new PlaceholderAllocator(kCard);
  TORCH_CHECK(device.index() <= 0, "a dry run models one card, cuda:0, and this code uses ", device, ".");
  const c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  at::Tensor tensor = at::detail::empty_strided_generic(sizes, strides, device.is_cpu() ? host : card, keys, dtype);
  add_flags(tensor, kBorn);
  return tensor;
}

at::Tensor on_host(const at::Tensor& tensor) {
  auto alias = at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [owner = tensor.storage()](void*) {},
      at::TensorOptions(tensor.scalar_type()), c10::Device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Card card() {
  std::lock_guard lock(locks::watchers);
  const auto& model = state.model;
  if (!model) return {};
  return {model->allocator.allocated(), model->allocator.reserved(), model->most_allocated, model->most_reserved};
}

void reset_card_peaks() {
  std::lock_guard lock(locks::watchers);
  if (!state.model) return;
  state.model->most_allocated = state.model->allocator.allocated();
  state.model->most_reserved = state.model->allocator.reserved();
}

void empty_card_cache() {
  std::lock_guard lock(locks::watchers);
  if (state.model) with_segments_reported([](auto& allocator) { return allocator.empty_cache(), true; });
}

bool card_has_room(int64_t nbytes) {
  std::lock_guard lock(locks::watchers);
  return state.model && with_segments_reported([&](auto& allocator) { return allocator.make_room(nbytes); });
}

uint8_t add_flags(const at::TensorBase& tensor, uint8_t flags) {
  const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return 0;
  std::lock_guard lock(locks::watchers);
  if (const auto found = state.known.find(storage.unsafeGetStorageImpl()); found != state.known.end())
    return found->second.flags |= flags;
  if (!flags) return 0;
  if (state.known.size() > 2 * state.known_after_sweep + 1024) forget_expired();
  state.known.emplace(storage.unsafeGetStorageImpl(), Known{storage.getWeakStorageImpl(), flags});
  return flags;
}

}  // namespace memkit::dry_run
