#include "torch/meter/ledger.h"

namespace memkit::meter {
namespace {

// A program may keep making storages that no allocator reports, as `from_numpy` does.
constexpr size_t kMostOlder = 1 << 17;

// The usual accessors would raise for a lazy storage, and copy a copy-on-write one.
const void* address_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
}

}  // namespace

// An activation outlives the forward that made it, or was saved for the backward pass that frees it.
Label Ledger::Entry::classify(bool freed_by_backward) const {
  if (label) return *label;
  const auto [owner, phase] = maker.place;
  const bool outlived = phase == Phase::kForward && *maker.returned;
  return {owner, outlived || (freed_by_backward && phase != Phase::kBackward) ? kActivations : kTemporaries};
}

void Ledger::allocated(const void* address, int64_t nbytes, double seconds) {
  has_allocated_ = true;
  auto call = current_call();
  record(nbytes, seconds, call.place);
  live_[address] = {nbytes, now_.event, std::move(call)};
}

void Ledger::grew(const void* address, int64_t nbytes) {
  const auto found = live_.find(address);
  if (found == live_.end() || found->second.birth != now_.event) return;
  found->second.nbytes += nbytes;
  now_.level += nbytes;
  timeline_.raise_latest(nbytes);
  update_peak();
}

void Ledger::freed(const void* address, int64_t nbytes, double seconds) {
  const auto place = current_call().place;
  if (const auto found = live_.find(address); found != live_.end()) {
    const auto& entry = found->second;
    const auto [owner, kind] = entry.classify(place.phase == Phase::kBackward);
    nbytes = entry.nbytes;
    timeline_.credit(entry.birth, kind, nbytes);
    if (entry.birth <= peak_.event) freed_since_peak_[owner][kind] += nbytes;
    live_.erase(found);
  }
  record(-nbytes, seconds, place);
}

void Ledger::label(const c10::Storage& storage, Label label) {
  const auto* address = address_of(storage);
  if (const auto found = live_.find(address); found != live_.end()) {
    if (auto& known = found->second.label; !known || !known->owner) known = label;
    older_.erase(storage.unsafeGetStorageImpl());  // It has been given new bytes, as FSDP's weights are.
  } else if (const auto older = older_.find(storage.unsafeGetStorageImpl()); older != older_.end()) {
    if (!older->second.label.owner) older->second.label = label;
  } else if (address && older_.size() < kMostOlder) {
    older_.emplace(storage.unsafeGetStorageImpl(),
                   Older{storage.getWeakStorageImpl(), int64_t(storage.nbytes()), label});
  }
}

Owner Ledger::owner_of(const c10::Storage& storage) const {
  if (const auto found = live_.find(address_of(storage)); found != live_.end())
    return found->second.classify(false).owner;
  const auto found = older_.find(storage.unsafeGetStorageImpl());
  return found != older_.end() ? found->second.label.owner : 0;
}

Statement Ledger::statement() const {
  Statement result{peak_, freed_since_peak_, {}, lazy_at_peak_};
  auto timeline = timeline_;
  for (const auto& [address, entry] : live_) {
    const auto [owner, kind] = entry.classify(false);
    timeline.credit(entry.birth, kind, entry.nbytes);
    if (entry.birth <= peak_.event) result.born[owner][kind] += entry.nbytes;
  }
  for (const auto& [storage, entry] : older_) result.older[entry.label.owner][entry.label.kind] += entry.nbytes;
  result.samples = timeline.samples();
  return result;
}

void Ledger::record(int64_t change, double seconds, Place place) {
  now_ = {now_.event + 1, seconds, now_.level + change, place};
  timeline_.add(now_);
  update_peak();
}

void Ledger::update_peak() {
  if (now_.level <= peak_.level) return;
  peak_ = now_;
  lazy_at_peak_ = lazy::LazyStorage::total_bytes();
  freed_since_peak_.clear();
  std::erase_if(older_, [](const auto& item) { return item.second.storage.expired(); });
}

}  // namespace memkit::meter
