// One device's memory: its live blocks, its timeline, and what made up its peak. Nothing here grows with the number of
// events.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/flat_hash_map.h>

#include <map>
#include <optional>
#include <unordered_map>

#include "torch/lazy/tensor.h"
#include "torch/meter/device_watch.h"
#include "torch/tracking/growth.h"
#include "torch/tracking/timeline.h"

namespace memkit::meter {

struct Label {
  Owner owner;
  Kind kind;
};

// What was live at one event, of the blocks that the ledger saw being born.
struct Moment {
  Sample sample;
  SiteId site = 0;
  std::map<Origin, ByKind> born{};
};

struct Statement {
  Moment peak;
  std::map<Owner, ByKind> older{};  // The labelled storages that the ledger did not see being born, at the peak.
  std::optional<std::pair<Refusal, Moment>> refusal{};  // The latest.
  int64_t lazy_bytes = 0;
  uint64_t older_checks = 0;
  std::vector<Sample> samples{};
};

// Used under `locks::watchers`.
class Ledger {
 public:
  void allocated(const void* address, int64_t nbytes, double seconds);
  // The block of the latest event has turned out larger.
  void grew(const void* address, int64_t nbytes);
  void freed(const void* address, int64_t nbytes, double seconds);
  void reserved(int64_t change) { most_reserved_ = std::max(most_reserved_, reserved_ += change); }
  void refused(const Refusal& refusal);

  // A label holds for the block's whole life, the past included. The first one that names a module stays.
  void label(const c10::Storage& storage, Label label);
  Owner owner_of(const c10::Storage& storage) const;
  std::optional<Origin> origin_of(const c10::Storage& storage) const;

  bool is_in_use() const { return has_allocated_ || refusal_; }
  int64_t level() const { return now_.level; }
  int64_t peak() const { return peak_.sample.level; }
  int64_t most_reserved() const { return most_reserved_; }
  Growth& growth() { return growth_; }
  Statement statement() const;

 private:
  struct Entry {
    int64_t nbytes = 0;
    uint64_t birth = 0;
    Call maker;
    SiteId site = 0;
    std::optional<Label> label{};

    Origin origin() const { return {maker.place.owner, site}; }
    // An optimizer's state may fill up over many steps, and is bounded all the same.
    bool may_leak() const { return !label || label->kind != kOptimizerState; }
    Label classify(bool freed_by_backward) const;
    void add_to(Moment& moment, Label label) const;
  };

  // Nobody reports the end of such a storage on the CPU, so new peaks look for those that are gone.
  struct Older {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t nbytes;
    Label label{};
  };

  void record(int64_t change, double seconds, Place place);
  void update_peak();
  void forget_expired();

  ska::flat_hash_map<const void*, Entry> live_;
  std::unordered_map<const c10::StorageImpl*, Older> older_;
  Timeline timeline_;
  Growth growth_;
  Sample now_;
  // These hold the blocks that have been freed since. The statement adds those that still live.
  Moment peak_;
  std::optional<std::pair<Refusal, Moment>> refusal_;
  int64_t lazy_at_peak_ = lazy::LazyStorage::total_bytes();
  int64_t reserved_ = 0, most_reserved_ = 0;
  Sample checked_;  // When `older_` last was.
  uint64_t older_checks_ = 0;
  bool has_allocated_ = false;
};

}  // namespace memkit::meter
