#include "torch/meter/ledger.h"

namespace memkit::meter {
namespace {

Place place_of(const std::shared_ptr<OpenCall>& call) { return call ? call->place : Place{}; }

}  // namespace

// An activation outlives the forward that made it, or was saved for the backward pass that frees it.
Label Ledger::Entry::classify(bool freed_by_backward) const {
  if (label) return *label;
  const auto [owner, phase] = place_of(maker);
  const bool outlived = phase == Phase::kForward && maker->returned;
  return {owner, outlived || (freed_by_backward && phase != Phase::kBackward) ? kActivations : kTemporaries};
}

void Ledger::allocated(const void* address, int64_t nbytes, double seconds) {
  has_allocated_ = true;
  record(nbytes, seconds);
  live_[address] = {nbytes, now_.event, current_call()};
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
  if (const auto found = live_.find(address); found != live_.end()) {
    const auto& entry = found->second;
    const auto [owner, kind] = entry.classify(place_of(current_call()).phase == Phase::kBackward);
    nbytes = entry.nbytes;
    timeline_.credit(entry.birth, kind, nbytes);
    if (entry.birth <= peak_.event) freed_since_peak_[owner][kind] += nbytes;
    live_.erase(found);
  }
  record(-nbytes, seconds);
}

void Ledger::label(const void* address, int64_t nbytes, Label label, bool replace) {
  const auto found = live_.find(address);
  auto& entry = found != live_.end() ? found->second : older_.emplace(address, Entry{nbytes}).first->second;
  if (replace || !entry.label) entry.label = label;
}

Owner Ledger::owner_of(const void* address) const {
  for (const auto* entries : {&live_, &older_})
    if (const auto found = entries->find(address); found != entries->end()) return found->second.classify(false).owner;
  return 0;
}

Statement Ledger::statement() const {
  Statement result{peak_, freed_since_peak_};
  auto timeline = timeline_;
  for (const auto& [address, entry] : live_) {
    const auto [owner, kind] = entry.classify(false);
    timeline.credit(entry.birth, kind, entry.nbytes);
    if (entry.birth <= peak_.event) result.at_peak[owner][kind] += entry.nbytes;
  }
  for (const auto& [address, entry] : older_) result.older[entry.label->owner][entry.label->kind] += entry.nbytes;
  result.samples = timeline.samples();
  return result;
}

void Ledger::record(int64_t change, double seconds) {
  now_ = {now_.event + 1, seconds, now_.level + change, place_of(current_call())};
  timeline_.add(now_);
  update_peak();
}

void Ledger::update_peak() {
  if (now_.level <= peak_.level) return;
  peak_ = now_;
  freed_since_peak_.clear();
}

}  // namespace memkit::meter
