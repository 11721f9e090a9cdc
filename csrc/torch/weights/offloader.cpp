#include "torch/weights/offloader.h"

#include <set>

#include "torch/current_stream.h"
#include "torch/dry_run/placeholders.h"
#include "torch/lazy/buffers.h"
#include "torch/locks.h"
#include "torch/modes.h"

namespace memkit::weights {

Offloader::Offloader(c10::Device device, Options options)
    : device_(device),
      manager_(device),
      budget_{residency::Kind::kState, int64_t(options.budget), options.folder},
      options_(std::move(options)) {
  install_kernels();
  std::lock_guard lock(locks::residency);
  options_.may_cache = options_.may_cache && !manager_.is_dry() && transfer::Engine::is_on_disk(budget_.folder);
  if (device.is_cpu() && !manager_.is_dry()) arena_.emplace(/*serves_all=*/false);
}

Offloader::~Offloader() {
  std::lock_guard lock(locks::residency);
  try {
    for (const auto& [storage, entry] : std::exchange(entries_, {})) drop_deferred(*entry);
    while (!resident_.empty())
      resident_.back()->buffer.written = resident_.back()->was_used = false, evict(resident_.back());
    budget_.slack = 0;
    manager_.settle(budget_);
  } catch (const std::exception&) {
    // The device has shut down, or belongs to the parent process.
  }
}

EntryPtr Offloader::entry_of(const at::Tensor& tensor) const {
  const auto found = entries_.find(lazy::LazyStorage::of(tensor));
  return found == entries_.end() ? nullptr : found->second;
}

// The weak reference keeps the address, and so the key, from being reused.
EntryPtr Offloader::add_entry(const c10::Storage& storage, residency::Buffer buffer) {
  auto* lazy = static_cast<lazy::LazyStorage*>(storage.unsafeGetStorageImpl());
  auto entry = std::make_shared<Entry>(Entry{lazy, storage.getWeakStorageImpl(), std::move(buffer), storage.nbytes()});
  managed_bytes_ += entry->size;
  if (entry->buffer.resident) resident_.push_back(entry), resident_bytes_ += entry->size;
  return entries_[lazy] = entry;
}

c10::Storage Offloader::new_storage(size_t nbytes, size_t misalignment) {
  auto storage = lazy::LazyStorage::provided_by(shared_from_this(), nbytes, device_, misalignment);
  if (manager_.is_dry()) dry_run::add_flags(lazy::bytes_of(storage), dry_run::kBorn | dry_run::kMadeUp);
  return storage;
}

c10::Storage Offloader::adopt(const c10::Storage& real) {
  const auto storage = new_storage(real.nbytes(), device_.is_cpu() ? lazy::misalignment_of(real) : 0);
  if (real.device() != device_) {
    auto home = manager_.engine().new_home(real.nbytes(), 0, budget_.folder);
    manager_.engine().store_part(home, 0, real, {});
    home.written.wait();
    add_entry(storage, {.home = std::move(home)});
    return storage;
  }
  const bool fits = make_room(real.nbytes());
  meter::Meter::disown(real);
  if (const auto earlier = made_real_.extract(real.unsafeGetStorageImpl())) reserved_ -= earlier.mapped()->size;
  const auto entry = add_entry(storage, {.resident = real, .written = true, .owner = current_stream(device_)});
  manager_.use(budget_, entry->buffer, current_stream(device_));
  entry->was_used = true;
  if (!fits) evict(entry);
  return storage;
}

std::vector<at::Tensor> Offloader::manage(const std::vector<at::Tensor>& tensors, const std::vector<int64_t>& keys) {
  std::lock_guard lock(locks::residency);
  collect();
  std::unordered_map<const c10::StorageImpl*, c10::Storage> managed;
  std::vector<std::pair<c10::Storage, lazy::ValuePtr>> taken_over;
  std::vector<at::Tensor> result;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    auto& storage = managed[lazy::storage_of(tensor).unsafeGetStorageImpl()];
    TORCH_CHECK(!manager_.is_dry() || dry_run::add_flags(tensor, 0) & dry_run::kBorn,
                "a dry run cannot model offloading a model from before it. Build the model inside the dry run.");
    const bool is_first = !storage;
    if (is_first && entry_of(tensor)) storage = lazy::storage_of(tensor);
    if (!storage) {
      const auto recipe = lazy::recipe_of(tensor);
      if (!recipe || !recipe->device.is_cpu()) {
        storage = adopt(tensor.storage());
      } else if (device_.is_cpu()) {
        taken_over.emplace_back(storage = lazy::storage_of(tensor), recipe);
      } else {
        add_entry(storage = new_storage(recipe->nbytes), {.home = {recipe}});
      }
    }
    result.push_back(lazy::adopt(Geometry::of(tensor).over(storage)));
  }
  // Nothing can fail from here on.
  for (const auto& [storage, recipe] : taken_over) {
    auto no_recipe = std::make_shared<lazy::Value>(recipe->nbytes, device_);
    no_recipe->misalignment = recipe->misalignment;
    add_entry(storage, {.home = {recipe}});
    lazy::RecipeLock nothing_is_being_computed;
    static_cast<lazy::LazyStorage*>(storage.unsafeGetStorageImpl())->hand_over(shared_from_this(), no_recipe);
  }
  for (const auto& tensor : result) entry_of(tensor)->owners = 0;
  for (size_t i = 0; i < result.size(); ++i) {
    const auto entry = entry_of(result[i]);
    if (entry->owners++ > 0) continue;
    by_key_[entry->key = keys.at(i)] = entry;
    // A new gradient takes its place in the order of a step.
    if (result.size() == 1) order_.note(entry->key);
  }
  return result;
}

std::vector<at::Tensor> Offloader::release(const std::vector<at::Tensor>& tensors) {
  std::lock_guard lock(locks::residency);
  take_back_loans();
  // A full disk shows here, before anything has changed.
  for (const auto& tensor : tensors) {
    if (const auto entry = entry_of(tensor); entry && !entry->lent) {
      catch_up(entry);
      entry->was_used = false;
      evict(entry);
      entry->buffer.home.written.wait();
    }
  }
  std::unordered_map<EntryPtr, c10::Storage> copies;
  std::vector<at::Tensor> result = tensors;
  for (auto& tensor : result) {
    const auto entry = entry_of(tensor);
    if (!entry || entry->lent) continue;
    if (device_.is_cpu()) {
      lazy::RecipeLock nothing_is_being_computed;
      lazy::LazyStorage::of(tensor)->hand_over(nullptr, entry->buffer.home.value);
      remove(entry);
    } else {
      auto& copy = copies[entry];
      if (!copy) copy = c10::Storage(c10::make_intrusive<lazy::LazyStorage>(entry->buffer.home.value, nullptr));
      tensor = lazy::adopt(Geometry::of(tensor).over(copy));
    }
  }
  return result;
}

void Offloader::set_reserved(size_t nbytes) {
  std::lock_guard lock(locks::residency);
  runs_until_look_ = 0;
  collect();
  made_real_.clear();
  reserved_ = nbytes;
  make_room(0);
}

void Offloader::set_in_optimizer(bool is_inside) {
  std::lock_guard lock(locks::residency);
  optimizer_thread_ = is_inside ? std::this_thread::get_id() : std::thread::id();
}

size_t Offloader::resident_bytes(const std::vector<at::Tensor>& tensors) {
  std::lock_guard lock(locks::residency);
  std::set<EntryPtr> seen;
  size_t total = 0;
  for (const auto& tensor : tensors)
    if (const auto entry = entry_of(tensor); entry && entry->buffer.resident && seen.insert(entry).second)
      total += entry->size;
  return total;
}

void Offloader::forget(const lazy::LazyStorage& storage) noexcept {
  std::lock_guard lock(locks::watchers);
  dead_.push_back(&storage);
}

// Its value is lost, unless deferred operators still need it.
void Offloader::remove(const EntryPtr& entry) {
  if (entry->storage) managed_bytes_ -= entry->size, entries_.erase(std::exchange(entry->storage, nullptr));
  if (entry->deferred) return;
  entry->buffer.written = entry->was_used = false;
  entry->buffer.home.value = {};
  evict(entry);
  entry->buffer.home = {};
}

void Offloader::collect() {
  std::vector<const c10::StorageImpl*> dead;
  if (std::lock_guard lock(locks::watchers); !dead_.empty()) dead.swap(dead_);
  for (const auto* storage : dead) {
    // Its address may have gone to a new storage, if no entry held it.
    if (const auto real = made_real_.find(storage); real != made_real_.end() && real->second->weak.expired())
      reserved_ -= real->second->size, made_real_.erase(real);
    const auto found = entries_.find(storage);
    if (found == entries_.end() || !found->second->weak.expired()) continue;
    const auto entry = found->second;
    if (entry->lent && entry->buffer.resident) --entry->users;
    entry->lent = {};
    remove(entry);
    drop_deferred_if_unseen(*entry);
  }
  if (!exported_.empty() && runs_until_look_-- <= 0) take_back_loans();
}

}  // namespace memkit::weights
