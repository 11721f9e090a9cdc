// A source is how a cell gets its value when that is not simply in its memory or in its home.
//
// A home covers the tiers and the checkpoint files. What is left is work that has been put off: the cell's bytes are
// then those from before that work, and whoever wants to read or write them has the source run first.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

class Source {
 public:
  virtual ~Source() = default;
  // Brings its cells up to date, and lets go of them. If that fails, nothing is lost, and it can be tried again.
  virtual void run() = 0;
  // One of its cells has died. Once all have, the work is dropped.
  virtual void notice_death() = 0;
  // Whether it will pass its cells through in tiles, so that fetching one of them ahead would be wasted.
  virtual bool needs_tiles() const = 0;
};

// Memory that is no cell, and that its owner can move to a tier if the account has nothing else left to evict.
class Evictable {
 public:
  virtual ~Evictable() = default;
  // Its address, or null if it is in use or has gone.
  virtual const void* idle_block() const = 0;
  virtual void evict() = 0;
};

inline void catch_up(const Cell& cell) {
  if (const auto source = cell.source) source->run();
}

}  // namespace memkit::pool
