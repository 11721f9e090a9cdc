#include "torch/lazy/tensor.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch/compat.h"
#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/evaluate.h"
#include "torch/locks.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/pinned/driver.h"

namespace memkit::lazy {
namespace {

// Computing temporary bytes costs a jump of the generator however little it draws, so it counts as at least this much.
constexpr size_t kSmallestRecomputation = 1 << 20;
constexpr size_t kMostRecomputations = 64;

thread_local int recipe_locks_held = 0;
std::atomic<uint64_t> tensors_made = 0;

class LazyTensorImpl final : public c10::TensorImpl {
 public:
  // Takes the place of `plain`, which nothing else may refer to yet.
  explicit LazyTensorImpl(TensorImpl& plain, c10::Storage storage = {})
      : TensorImpl(plain.key_set(), plain.dtype(), plain.device()) {
    copy_tensor_metadata(&plain, this, plain.version_counter(), plain.allow_tensor_metadata_change());
    set_autograd_meta(std::move(compat::autograd_meta(plain)));
    if (storage) storage_ = std::move(storage);
    update_key();
  }
  ~LazyTensorImpl() override { LazyTensorImpl::release_resources(); }

  void release_resources() override {
    // The storage goes first, so that the end of the lease finds this tensor gone.
    TensorImpl::release_resources();
    stand_guard_over(nullptr);
  }

  bool has_storage() const override { return touch(), TensorImpl::has_storage(); }
  const c10::Storage& storage() const override { return touch(), TensorImpl::storage(); }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_metadata_change) const override {
    return shallow_copy_and_detach(c10::VariableVersion(version), allow_metadata_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_metadata_change) const override {
    std::optional<ops::WithoutDispatchModes> unseen;  // Or torch would ask the mode for the copy.
    if (const auto* storage = LazyStorage::of(*this); storage && storage->provider() && !ops::is_under_tracing_mode())
      unseen.emplace();
    at::Tensor copy(TensorImpl::shallow_copy_and_detach(std::move(version), allow_metadata_change));
    return guarded_if_lazy(std::move(copy)).unsafeReleaseIntrusivePtr();
  }

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override {
    TensorImpl::shallow_copy_from(other);
    update_key();
  }

  void update_key() {
    auto* storage = LazyStorage::of(*this);
    if (storage != guarded()) stand_guard_over(storage);
    set_key(storage);
  }

  void end_address_lease() { address_lease_.reset(); }

  void set_key(bool wanted) {
    // A Python subclass needs the key for its own dispatch.
    wanted |= key_set_.has(c10::DispatchKey::Python);
    if (wanted != key_set_.has(kTensorKey)) key_set_ = wanted ? key_set_.add(kTensorKey) : key_set_.remove(kTensorKey);
  }

 private:
  void touch() const {
    if (auto* storage = LazyStorage::of(*this)) {
      if (MetadataOnly::active) return;
      if (const auto& provider = storage->provider()) {
        provider->give_address(*storage, {address_lease_, serial_});
      } else {
        storage->materialize();
      }
    }
    if (key_set_.has(kTensorKey)) const_cast<LazyTensorImpl*>(this)->update_key();
  }

  LazyStorage* guarded() const { return guarded_.load(); }

  // Several threads may notice at once that the storage has become real.
  void stand_guard_over(LazyStorage* storage) {
    if (storage) {
      c10::raw::weak_intrusive_ptr::incref(storage);
      storage->count_guards(+1);
    }
    auto* earlier = guarded_.exchange(storage);
    if (!earlier) return;
    earlier->count_guards(-1);
    c10::raw::weak_intrusive_ptr::decref(earlier);
    if (storage || earlier != storage_.unsafeGetStorageImpl()) address_lease_.reset();
  }

  const uint64_t serial_ = tensors_made++;
  std::atomic<LazyStorage*> guarded_ = nullptr;  // A weak reference.
  mutable std::shared_ptr<void> address_lease_;
};

}  // namespace

uint64_t next_tensor_serial() { return tensors_made; }

RecipeLock::RecipeLock() { locks::recipes.lock(), ++recipe_locks_held; }
RecipeLock::~RecipeLock() { --recipe_locks_held, locks::recipes.unlock(); }
bool RecipeLock::held_by_this_thread() { return recipe_locks_held > 0; }

LazyStorage::LazyStorage(ValuePtr value, c10::Allocator* pinned)
    : StorageImpl(use_byte_size_t{}, value->nbytes, c10::DataPtr(nullptr, value->device),
                  pinned ? pinned : c10::GetAllocator(value->device.type()), /*resizable=*/true),
      value_(std::move(value)),
      pinned_(pinned),
      home_stream_(current_stream(device())) {
  if (nbytes() == 0) {
    keep_bytes();
  } else {
    forbid_access();
  }
}

c10::Storage LazyStorage::provided_by(std::shared_ptr<Provider> provider, size_t nbytes, c10::Device device,
                                      size_t misalignment) {
  auto storage = c10::make_intrusive<LazyStorage>(std::make_shared<Value>(nbytes, device), nullptr);
  storage->value_->misalignment = misalignment;
  storage->provider_ = std::move(provider);
  return c10::Storage(std::move(storage));
}

// The provider has a weak reference to this, which would keep it from ever being destroyed.
void LazyStorage::release_resources() {
  StorageImpl::release_resources();
  count_as_lazy(0);
  value_.reset();
  if (provider_) provider_->forget(*this);
  provider_.reset();
  contents_.reset();
}

LazyStorage* LazyStorage::of(const c10::Storage& bytes) {
  auto* storage = bytes.unsafeGetStorageImpl();
  if (!storage || &typeid(*storage) != &typeid(LazyStorage)) return nullptr;
  auto* lazy = static_cast<LazyStorage*>(storage);
  return lazy->state_ == State::kReal ? nullptr : lazy;
}

void LazyStorage::materialize() {
  if (provider_) return provider_->make_real(*this);
  // The workers of an operator that runs on temporary bytes must not wait for the lock that their own caller holds.
  if (state_ == State::kTemporary && at::in_parallel_region()) return;
  RecipeLock lock;
  if (has_bytes()) return;
  attach({0, nbytes()});
  keep_bytes();
}

void LazyStorage::attach(Range range) {
  const auto reader = current_stream(device());
  TORCH_CHECK(!pinned::is_capturing(reader),
              "a lazy tensor was first touched during graph capture. Call memkit.materialize() before capturing.");
  // In eager mode the memory would belong to the stream that made the tensor, and the caching allocator relies on it.
  c10::StreamGuard guard(home_stream_);
  bool partial = device().is_cpu() && !range.empty() && range.size() < nbytes();
  auto buffer =
      partial ? reserve(nbytes(), range, misalignment()) : allocate(nbytes(), device(), allocator(), misalignment());
  if (!range.empty())
    recomputed_bytes_ += std::max(evaluate(value_, range, {buffer}, {0, nbytes()}, /*may_cache=*/true),
                                  std::min(nbytes(), kSmallestRecomputation));
  // Readers on other streams ordered themselves after the line that made the tensor, which is earlier than this.
  if (!device().is_cpu()) {
    home_stream_.synchronize();
    // A `stream_safe` block saw this operator before there was any memory to record.
    c10::impl::VirtualGuardImpl(device_type()).recordDataPtrOnStream(buffer.data_ptr(), reader);
  }
  attach(std::move(buffer.mutable_data_ptr()));
}

void LazyStorage::attach(c10::DataPtr bytes) {
  set_data_ptr_noswap(std::move(bytes));
  compat::allow_access(*this);
  count_as_lazy(0);
  state_ = State::kTemporary;
}

void LazyStorage::keep_bytes() {
  count_as_lazy(0);
  state_ = State::kReal;
  value_.reset();
}

void LazyStorage::drop_bytes() {
  state_ = State::kLazy;
  set_data_ptr_noswap(c10::DataPtr(nullptr, device()));
  forbid_access();
}

bool LazyStorage::recomputed_too_often() const { return recomputed_bytes_ / kMostRecomputations >= nbytes(); }

void LazyStorage::forbid_access() {
  count_as_lazy(nbytes());
  release_data_and_set_meta_custom_data_ptr_error_msg_(
      "this tensor is lazy and has no bytes yet. Call memkit.materialize() on it first.");
}

bool has_foreign_memory(const at::Tensor& tensor) {
  const auto& storage = storage_of(tensor);
  const auto deleter = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get_deleter();
  const bool is_torchs =
      deleter == c10::GetCPUAllocator()->raw_deleter() || deleter == c10::GetDefaultCPUAllocator()->raw_deleter();
  return storage.device().is_cpu() && !storage.allocator() && !storage.resizable() && !is_torchs;
}

at::Tensor make_lazy_tensor(const Geometry& geometry, ValuePtr value, c10::Allocator* pinned) {
  return guarded_twin(geometry.over(c10::Storage(c10::make_intrusive<LazyStorage>(std::move(value), pinned))));
}

at::Tensor bytes_of(const c10::Storage& storage) {
  return guarded_if_lazy(Geometry::contiguous({int64_t(storage.nbytes())}, c10::kByte).over(storage));
}

ValuePtr recipe_of(const at::TensorBase& tensor) {
  RecipeLock lock;
  auto* storage = LazyStorage::of(tensor);
  return storage && !storage->provider() ? storage->value() : nullptr;
}

at::Tensor guarded_twin(const at::Tensor& plain, c10::Storage storage) {
  return at::detail::make_tensor<LazyTensorImpl>(*plain.unsafeGetTensorImpl(), std::move(storage));
}

bool can_be_lazy(const at::TensorBase& tensor) {
  const auto* impl = tensor.unsafeGetTensorImpl();
  return &typeid(*impl) == &typeid(LazyTensorImpl);
}

at::Tensor guarded_if_lazy(at::Tensor view) {
  if (can_be_lazy(view)) {
    update_key(view);
  } else if (auto* storage = LazyStorage::of(view)) {
    auto& impl = *view.unsafeGetTensorImpl();
    if (compat::has_no_other_owner(view) && typeid(impl) == typeid(c10::TensorImpl))
      return at::detail::make_tensor<LazyTensorImpl>(impl);
    std::shared_ptr<void> lease;
    if (const auto& provider = storage->provider()) {
      provider->give_address(*storage, {lease, next_tensor_serial(), /*outlives_operator=*/true});
    } else {
      storage->materialize();
    }
  }
  return view;
}

void end_address_lease(const at::TensorBase& tensor) {
  if (can_be_lazy(tensor)) static_cast<LazyTensorImpl*>(tensor.unsafeGetTensorImpl())->end_address_lease();
}

void update_key(const at::TensorBase& tensor) {
  if (can_be_lazy(tensor)) static_cast<LazyTensorImpl*>(tensor.unsafeGetTensorImpl())->update_key();
}

void remove_key(const at::TensorBase& tensor) {
  if (can_be_lazy(tensor)) static_cast<LazyTensorImpl*>(tensor.unsafeGetTensorImpl())->set_key(false);
}

void materialize(const at::TensorBase& tensor) {
  if (auto* storage = LazyStorage::of(tensor)) storage->materialize();
  update_key(tensor);
}

}  // namespace memkit::lazy
