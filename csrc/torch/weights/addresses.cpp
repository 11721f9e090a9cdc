// Whoever takes a raw address may keep it or write to it, so that storage becomes an ordinary resident one.
//
// Saving takes every address, and would end the budget. But it takes them from a state dict, and has no use for them
// once that is gone. So meanwhile the bytes are lent from where they wait: as pages of their file, which the kernel can
// drop, or to an accelerator as the pinned memory that it can address.
#include <ATen/Parallel.h>

#include "torch/compat.h"
#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/locks.h"
#include "torch/pinned/driver.h"
#include "torch/pinned/host_allocator.h"
#include "torch/weights/offloader.h"
#include "torch/writes/watch.h"

namespace memkit::weights {
namespace {

// Looking at every export takes as long as an operator, and a state dict may be kept for good.
constexpr int kRunsBetweenLooks = 64;

bool has_aliases(const Entry& entry) {
  const c10::Storage storage(entry.weak.lock());
  return storage && compat::count_owners(storage) - 1 > entry.owners;
}

}  // namespace

void Offloader::note_export() {
  std::lock_guard lock(locks::residency);
  for (const auto& [storage, entry] : entries_)
    if (has_aliases(*entry) && !std::exchange(entry->is_exported, true)) exported_.push_back(entry);
  runs_until_look_ = 0;
}

void Offloader::make_real(lazy::LazyStorage& storage) {
  if (storage.has_temporary_bytes() && at::in_parallel_region()) return;
  std::lock_guard lock(locks::residency);
  if (storage.has_bytes()) return;
  const auto entry = entries_.at(&storage);
  writes::announce(c10::Storage(entry->weak.lock()));
  catch_up(entry);
  if (entry->is_exported && has_aliases(*entry) && lend(entry, storage)) return;

  if (entry->is_mapped) evict(entry);
  Use(*this, {entry}).bytes(entry, /*writes=*/true);
  if (!entry->buffer.resident) place(entry, /*urgent=*/true, /*overwrites=*/false);  // It is larger than the room.
  // Its new owner may use it on any stream.
  entry->buffer.arrival.wait();
  entry->buffer.home.written.order_before_unless_failed(current_stream(c10::kCPU));
  const auto bytes = entry->buffer.resident;
  if (bytes.use_count() == 2 && !bytes.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj()) {
    storage.attach(std::move(bytes.mutable_data_ptr()));
  } else {
    storage.attach(c10::InefficientStdFunctionContext::makeDataPtr(bytes.mutable_data(), [bytes](void*) {}, device_));
  }
  stop_managing(entry, storage);
  if (!options_.largest_own_need && int64_t(reserved_) > budget_.limit && !std::exchange(has_warned_, true))
    TORCH_WARN("offloaded weights exceed their budget of ", budget_.limit,
               " bytes. Something has taken their addresses, as numpy(), torch.compile and custom kernels do, so "
               "they have to stay resident.");
}

void Offloader::stop_managing(const EntryPtr& entry, lazy::LazyStorage& storage) {
  storage.keep_bytes();
  remove(entry);
  reserved_ += entry->size = storage.nbytes();
  made_real_[&storage] = entry;
}

bool Offloader::lend(const EntryPtr& entry, lazy::LazyStorage& storage) {
  auto& buffer = entry->buffer;
  if (manager_.is_dry()) {
    evict(entry);
    entry->lent = lazy::reserve(entry->size, {});
  } else if (!is_short_of(0)) {
    entry->lent = Use(*this, {entry}).bytes(entry, /*writes=*/true);
    buffer.arrival.wait();
    ++entry->users;
  } else if (device_.is_cpu()) {
    if (!buffer.resident && !buffer.home.value->extent) {
      // In parts, since it may be larger than the room.
      auto home = manager_.engine().new_home(entry->size, manager_.misalignment(buffer), budget_.folder);
      const size_t step = std::max<int64_t>(room() / 2, 1 << 12);
      for (size_t begin = 0; begin < entry->size; begin += step) {
        Use room_for_it(*this, {}, step);
        auto part = fetch_part(*entry, {begin, std::min(begin + step, entry->size)}, /*urgent=*/true);
        manager_.write_part(budget_, part, home, begin);
        home.written.wait();
      }
      buffer.home = home;
    }
    buffer.written |= buffer.resident && !(buffer.home.value && buffer.home.value->extent);
    evict(entry);
    entry->lent = transfer::Engine::map_untouched(buffer.home);
  } else {
    evict(entry);
    buffer.home.written.wait();
    if (buffer.home.value->step || !buffer.home.value->bytes || buffer.home.value.use_count() > 1) {
      auto value = std::make_shared<lazy::Value>(entry->size, c10::kCPU);
      try {
        value->bytes = lazy::allocate(entry->size, c10::kCPU, pinned::role_allocator());
      } catch (const c10::Error&) {
        return false;
      }
      transfer::Engine::of(c10::kCPU).fetch(buffer.home, value->bytes, {}, /*urgent=*/true);
      buffer.home = {value};
    }
    const auto on_host = buffer.home.value->bytes;
    void* address = pinned::address_on(device_, on_host.mutable_data());
    if (!address) return false;
    entry->lent = {c10::Storage::use_byte_size_t{}, entry->size,
                   c10::InefficientStdFunctionContext::makeDataPtr(address, [on_host](void*) {}, device_)};
  }
  storage.attach({entry->lent.mutable_data(), device_});
  return true;
}

// Their readers may have written them.
void Offloader::take_back_loans() {
  runs_until_look_ = kRunsBetweenLooks;
  for (const auto& entry : std::vector(exported_)) {
    if (has_aliases(*entry)) {
      if (entry->lent) runs_until_look_ = std::min(runs_until_look_, int(exported_.size()) / kRunsBetweenLooks);
      continue;
    }
    const auto alive = entry->weak.lock();
    auto* storage = static_cast<lazy::LazyStorage*>(alive.get());
    if (entry->lent && storage && entry->storage) {
      auto& buffer = entry->buffer;
      const bool is_resident = bool(buffer.resident), has_moved = storage->data() != entry->lent.data();
      if (is_resident) {
        --entry->users;
      } else if (device_.is_cpu() && !has_moved) {
        auto home = manager_.engine().store(entry->lent, {}, {}, budget_.folder);
        home.written.wait();
        buffer.home = home;
      } else {
        buffer.home.written = transfer::Transfer::end_of(current_stream(device_));
      }
      has_moved ? stop_managing(entry, *storage) : storage->drop_bytes();
      entry->lent = {};
    }
    entry->is_exported = false;
  }
  std::erase_if(exported_, [](const EntryPtr& entry) { return !entry->is_exported; });
}

}  // namespace memkit::weights
