// One device's memory: its live blocks, its timeline, and what made up its peak. Nothing here grows with the number of
// events.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/flat_hash_map.h>

#include <map>
#include <optional>
#include <unordered_map>

#include "torch/lazy/tensor.h"
#include "torch/meter/timeline.h"

namespace memkit::meter {

struct Label {
  Owner owner;
  Kind kind;
};

using ByOwner = std::map<Owner, ByKind>;

struct Statement {
  Sample peak;
  ByOwner born;   // What was live at the peak, of the blocks that the ledger saw being born.
  ByOwner older;  // And of the labelled storages that it did not.
  int64_t lazy_bytes = 0;
  std::vector<Sample> samples{};
};

// Used under `locks::watchers`.
class Ledger {
 public:
  void allocated(const void* address, int64_t nbytes, double seconds);
  // The block of the latest event has turned out larger.
  void grew(const void* address, int64_t nbytes);
  void freed(const void* address, int64_t nbytes, double seconds);

  // A label holds for the block's whole life, the past included. The first one that names a module stays.
  void label(const c10::Storage& storage, Label label);
  Owner owner_of(const c10::Storage& storage) const;

  bool has_allocated() const { return has_allocated_; }
  int64_t peak() const { return peak_.level; }
  Statement statement() const;

 private:
  struct Entry {
    int64_t nbytes = 0;
    uint64_t birth = 0;
    Call maker;
    std::optional<Label> label{};

    Label classify(bool freed_by_backward) const;
  };

  // Nobody reports the end of such a storage on the CPU, so each new peak looks for those that are gone.
  struct Older {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t nbytes;
    Label label{};
  };

  void record(int64_t change, double seconds, Place place);
  void update_peak();

  ska::flat_hash_map<const void*, Entry> live_;
  std::unordered_map<const c10::StorageImpl*, Older> older_;
  Timeline timeline_;
  Sample now_, peak_;
  ByOwner freed_since_peak_;  // Of the blocks that were live at the peak.
  int64_t lazy_at_peak_ = lazy::LazyStorage::total_bytes();
  bool has_allocated_ = false;
};

}  // namespace memkit::meter
