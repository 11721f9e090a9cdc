#include "torch/writes/watch.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <unordered_map>

#include "torch/compat.h"
#include "torch/lazy/tensor.h"
#include "torch/locks.h"

namespace memkit::writes {
namespace {

auto& all_watched = *new std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Watched>>;

std::shared_ptr<Watched> find(const c10::StorageImpl* storage) {
  const auto found = all_watched.find(storage);
  return found == all_watched.end() ? nullptr : found->second.lock();
}

void on_mutable_access(c10::StorageImpl* storage);

bool is_copy_on_write(c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}

void record_stream_kernel(at::Tensor& tensor, c10::Stream stream) {
  tensor.storage().data_ptr();  // This raises for a storage that has been freed.
  record_stream(tensor.storage(), stream);
}

[[maybe_unused]] void replace_record_stream() {
  [[maybe_unused]] static auto* registration = [] {
    compat::WithoutWarnings overriding_is_meant;
    auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    return &library->impl("record_stream", &record_stream_kernel);
  }();
}

// Templates, so that only the branch for this torch is compiled.
bool has_our_hook(auto& storage) {
  if constexpr (HasHook<decltype(storage)>) {
    return storage.has_materializer() && !is_copy_on_write(storage);
  } else {
    return is_copy_on_write(storage);
  }
}

bool set_hook(auto& storage) {
  if constexpr (HasHook<decltype(storage)>) {
    return !storage.has_materializer() && (storage.set_materializer(&on_mutable_access), true);
  } else {
    if (storage.device().is_cuda()) replace_record_stream();
    return (storage.device().is_cpu() || storage.device().is_cuda()) && storage.allocator() && storage.nbytes() > 0 &&
           !is_copy_on_write(storage) && c10::impl::cow::lazy_clone_storage(storage);
  }
}

void clear_hook(auto& storage) {
  if constexpr (HasHook<decltype(storage)>) {
    storage.clear_materializer();
  } else {
    try {
      storage.mutable_data();
    } catch (const c10::Error&) {
      // It has no bytes any more, as after a dry run.
    }
  }
}

}  // namespace

// A storage with its watches. The weak reference keeps the address, and so the key, from being reused.
struct Watched {
  explicit Watched(const c10::Storage& bytes) : storage(bytes.getWeakStorageImpl()) {}
  ~Watched() {
    unhook();
    all_watched.erase(storage._unsafe_get_target());
  }

  // A hook that has gone was used where it could not be answered, or went with the old bytes in a resize.
  void notice_a_miss() {
    const auto alive = hooked ? storage.lock() : c10::intrusive_ptr<c10::StorageImpl>();
    if (!alive || has_our_hook(*alive)) return;
    hooked = wants_hook = false;
    for (Watch* watch : std::exchange(watches, {})) watch->fired_ = true;
  }

  void hook() {
    if (hooked || pauses || !wants_hook || watches.empty()) return;
    if (const auto alive = storage.lock()) hooked = wants_hook = set_hook(*alive);
  }

  void unhook() {
    notice_a_miss();
    if (const auto alive = storage.lock(); std::exchange(hooked, false) && alive) clear_hook(*alive);
  }

  // A listener may end any watch, its own too.
  void fire(const Watch* except) {
    unhook();
    auto is_due = [&](const Watch* watch) { return watch != except; };
    for (auto due = watches.end(); (due = std::ranges::find_if(watches, is_due)) != watches.end();) {
      Watch& watch = **due;
      watches.erase(due);
      watch.fired_ = true;
      if (const auto listener = watch.before_write_) listener();
    }
    hook();
  }

  const c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::vector<Watch*> watches;  // Those that have not fired.
  int pauses = 0;
  bool wants_hook = false, hooked = false;
};

namespace {

[[maybe_unused]] void on_mutable_access(c10::StorageImpl* storage) {
  // A worker's caller may hold the lock, and the recipes' lock comes after it.
  if (at::in_parallel_region() || lazy::RecipeLock::held_by_this_thread()) return;
  std::lock_guard lock(locks::residency);
  if (const auto watched = find(storage)) watched->fire(nullptr);
}

}  // namespace

Watch::Watch(const c10::Storage& storage, std::function<void()> before_write, bool hooks)
    : before_write_(std::move(before_write)) {
  std::lock_guard lock(locks::residency);
  watched_ = find(storage.unsafeGetStorageImpl());
  if (!watched_) all_watched[storage.unsafeGetStorageImpl()] = watched_ = std::make_shared<Watched>(storage);
  watched_->notice_a_miss();
  watched_->watches.push_back(this);
  watched_->wants_hook |= hooks;
  watched_->hook();
}

Watch::~Watch() {
  std::lock_guard lock(locks::residency);
  std::erase(watched_->watches, this);
  if (watched_->watches.empty()) watched_->unhook();
  watched_.reset();
}

bool Watch::has_fired() const {
  std::lock_guard lock(locks::residency);
  watched_->notice_a_miss();
  return fired_;
}

bool Watch::is_hooked() const { return !has_fired() && watched_->wants_hook; }

void announce(const c10::Storage& storage, const Watch* except) {
  std::lock_guard lock(locks::residency);
  if (const auto watched = find(storage.unsafeGetStorageImpl())) watched->fire(except);
}

void record_stream(const c10::Storage& storage, c10::Stream stream) {
  const c10::impl::VirtualGuardImpl backend(storage.device_type());
  const auto& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (!c10::impl::cow::is_cow_data_ptr(data) || !storage.allocator())
    return backend.recordDataPtrOnStream(data, stream);
  // The allocator knows its blocks by their deleter. This stands for the pointer that it gave out, and frees nothing.
  c10::DataPtr original(data.get(), data.get(), storage.allocator()->raw_deleter(), data.device());
  const auto keep_the_block = c10::make_scope_exit([&] { original.release_context(); });
  backend.recordDataPtrOnStream(original, stream);
}

void Pause::add(const c10::Storage& storage) {
  std::lock_guard lock(locks::residency);
  auto watched = find(storage.unsafeGetStorageImpl());
  if (!watched) return;
  watched->unhook();
  ++watched->pauses;
  paused_.push_back(std::move(watched));
}

Pause::~Pause() {
  if (paused_.empty()) return;
  std::lock_guard lock(locks::residency);
  for (const auto& watched : std::exchange(paused_, {})) --watched->pauses, watched->hook();
}

}  // namespace memkit::writes
