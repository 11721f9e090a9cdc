// One device's memory: its live blocks, its timeline, and what made up its peak. Nothing here grows with the number of
// events.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <optional>

#include "torch/meter/timeline.h"

namespace memkit::meter {

struct Label {
  Owner owner;
  Kind kind;
};

using ByOwner = std::map<Owner, ByKind>;

struct Statement {
  Sample peak;
  ByOwner at_peak;  // Of the blocks that the ledger saw being born.
  ByOwner older;    // Of the labelled blocks that it did not.
  std::vector<Sample> samples;
};

class Ledger {
 public:
  void allocated(const void* address, int64_t nbytes, double seconds);
  // The block of the latest event has turned out larger.
  void grew(const void* address, int64_t nbytes);
  void freed(const void* address, int64_t nbytes, double seconds);

  // A label holds for the block's whole life, the past included.
  void label(const void* address, int64_t nbytes, Label label, bool replace);
  Owner owner_of(const void* address) const;

  bool has_allocated() const { return has_allocated_; }
  int64_t peak() const { return peak_.level; }
  Statement statement() const;

 private:
  struct Entry {
    int64_t nbytes = 0;
    uint64_t birth = 0;
    std::shared_ptr<OpenCall> maker;
    std::optional<Label> label;

    Label classify(bool freed_by_backward) const;
  };

  void record(int64_t change, double seconds);
  void update_peak();

  ska::flat_hash_map<const void*, Entry> live_, older_;
  Timeline timeline_;
  Sample now_, peak_;
  ByOwner freed_since_peak_;  // Of the blocks that were live at the peak.
  bool has_allocated_ = false;
};

}  // namespace memkit::meter
