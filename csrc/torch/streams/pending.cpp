#include "torch/streams/pending.h"

#include "torch/compat.h"
#include "torch/locks.h"
#include "torch/pinned/host_allocator.h"
#include "torch/streams/segments.h"
#include "torch/writes/watch.h"

namespace memkit::streams {
namespace {

const c10::DataPtr& data_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

}  // namespace

Pending::~Pending() {
  try {
    collect();
    for (auto& [impl, held] : live_) dead_.push_back(std::move(held));
    for (const auto& held : dead_)
      for (auto stream : held.users) writes::record_stream(held.storage, stream);
  } catch (const std::exception& error) {
    TORCH_WARN("stream_safe could not hand its tensors back to the allocator: ", error.what());
  }
}

bool Pending::note_use(const c10::Storage& storage, c10::Stream stream) {
  if (!stream.device().is_cuda() || !pinned::outside_capture()) return false;
  const void* address = data_of(storage).get();
  // Waiting on any other stream than the right one would corrupt data.
  auto home = allocation_stream(storage);
  if (!home) return false;
  if (*home == stream) return true;
  std::lock_guard lock(locks::pending);
  auto& held =
      live_.try_emplace(storage.unsafeGetStorageImpl(), Held{storage, address, storage.nbytes(), *home}).first->second;
  if (std::ranges::find(held.users, stream) == held.users.end()) held.users.push_back(stream);
  return held.address == address;
}

void Pending::replace(const c10::StorageImpl& old, c10::Storage bytes) {
  std::lock_guard lock(locks::pending);
  auto entry = live_.extract(&old);
  if (!entry) return;
  entry.key() = bytes.unsafeGetStorageImpl();
  entry.mapped().storage = std::move(bytes);
  live_.insert(std::move(entry));
}

void Pending::collect() {
  std::lock_guard lock(locks::pending);
  if ((live_.empty() && dead_.empty()) || !pinned::outside_capture()) return;
  auto wait_at_home = [](const Held& held) {
    for (const auto& event : held.done) event.block(held.home);
  };
  for (auto entry = live_.begin(); entry != live_.end();) {
    Held& held = entry->second;
    const bool resized = data_of(held.storage).get() != held.address;
    if (!resized && compat::has_other_owners(held.storage)) {
      ++entry;
      continue;
    }
    for (auto stream : held.users) held.done.emplace_back(stream);
    if (resized) {
      wait_at_home(held);  // The old block is back with the allocator already.
    } else {
      dead_bytes_ += held.nbytes;
      dead_.push_back(std::move(held));
    }
    entry = live_.erase(entry);
  }
  for (; !dead_.empty(); dead_.pop_front()) {
    if (!std::ranges::all_of(dead_.front().done, &Event::passed)) {
      if (dead_bytes_ <= bound_) break;
      wait_at_home(dead_.front());
    }
    dead_bytes_ -= dead_.front().nbytes;
  }
}

}  // namespace memkit::streams
