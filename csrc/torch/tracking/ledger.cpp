#include "torch/tracking/ledger.h"

namespace memkit::meter {
namespace {

// A program may keep making storages that no allocator reports, as `from_numpy` does.
constexpr size_t kMostOlder = 1 << 17;
constexpr size_t kChecksPerEvent = 8;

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

void Ledger::Entry::add_to(Moment& moment, Label label) const {
  if (birth <= moment.sample.event) moment.born[{label.owner, site}][label.kind] += nbytes;
}

void Ledger::allocated(const void* address, int64_t nbytes, double seconds) {
  has_allocated_ = true;
  auto call = current_call();
  record(nbytes, seconds, call.place);
  const auto& entry = live_[address] = {nbytes, now_.event, std::move(call), current_site()};
  growth_.add(entry.origin(), nbytes);
}

void Ledger::grew(const void* address, int64_t nbytes) {
  const auto found = live_.find(address);
  if (found == live_.end() || found->second.birth != now_.event) return;
  found->second.nbytes += nbytes;
  if (found->second.may_leak()) growth_.enlarge(found->second.origin(), nbytes);
  now_.level += nbytes;
  timeline_.raise_latest(nbytes);
  update_peak();
}

void Ledger::freed(const void* address, int64_t nbytes, double seconds) {
  const auto place = current_call().place;
  if (const auto found = live_.find(address); found != live_.end()) {
    const auto& entry = found->second;
    const auto label = entry.classify(place.phase == Phase::kBackward);
    nbytes = entry.nbytes;
    timeline_.credit(entry.birth, label.kind, nbytes);
    entry.add_to(peak_, label);
    if (refusal_) entry.add_to(refusal_->second, label);
    if (entry.may_leak()) growth_.remove(entry.origin(), nbytes);
    live_.erase(found);
  }
  record(-nbytes, seconds, place);
}

void Ledger::refused(const Refusal& refusal) {
  refusal_.emplace(refusal, Moment{now_, current_site()});
  refusal_->second.sample.place = current_call().place;
}

void Ledger::label(const c10::Storage& storage, Label label) {
  const auto* address = address_of(storage);
  if (const auto found = live_.find(address); found != live_.end()) {
    if (auto& entry = found->second; entry.may_leak() && (!entry.label || !entry.label->owner)) {
      entry.label = label;
      if (!entry.may_leak()) growth_.remove(entry.origin(), entry.nbytes);
    }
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

std::optional<Origin> Ledger::origin_of(const c10::Storage& storage) const {
  const auto found = live_.find(address_of(storage));
  return found == live_.end() ? std::nullopt : std::optional(found->second.origin());
}

Statement Ledger::statement() const {
  Statement result{peak_, {}, refusal_, lazy_at_peak_, older_checks_};
  auto timeline = timeline_;
  for (const auto& [address, entry] : live_) {
    const auto label = entry.classify(false);
    timeline.credit(entry.birth, label.kind, entry.nbytes);
    entry.add_to(result.peak, label);
    if (result.refusal) entry.add_to(result.refusal->second, label);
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
  if (now_.level <= peak_.sample.level) return;
  peak_ = {now_, current_site()};
  lazy_at_peak_ = lazy::LazyStorage::total_bytes();
  forget_expired();
}

// In a deep model every layer sets a new peak. So a long list is checked only once the events since have paid for it,
// or when the peak has risen by 3%.
void Ledger::forget_expired() {
  const bool is_paid_for = (now_.event - checked_.event) * kChecksPerEvent >= older_.size();
  if (!is_paid_for && now_.level - checked_.level < checked_.level / 32) return;
  checked_ = now_;
  older_checks_ += older_.size();
  std::erase_if(older_, [](const auto& item) { return item.second.storage.expired(); });
}

}  // namespace memkit::meter
