// A bound on the memory that is dead but still waits for other streams.
//
// `record_stream` keeps a dead block out of use until the other stream has caught up, so a host that runs ahead of a
// slow stream allocates without end. A block can be reused at once, though, if the stream that it was allocated on
// first waits for the other one. That costs overlap, so it is done only for what exceeds the bound.
#pragma once

#include <c10/core/Storage.h>

#include <deque>
#include <unordered_map>

#include "torch/event.h"

namespace memkit::streams {

class Pending {
 public:
  explicit Pending(size_t bound) : bound_(bound) {}
  ~Pending();

  // Returns false if the use cannot be handled here, and must be left to the allocator.
  bool note_use(const c10::Storage& storage, c10::Stream stream);
  // The memory of `old` now lives in `bytes`.
  void replace(const c10::StorageImpl& old, c10::Storage bytes);
  // Finds the storages that have died, and lets go of those that are safe or over the bound.
  void collect();

 private:
  // The storage is held and its use count polled, because wrapping a device pointer turns `record_stream` off.
  struct Held {
    c10::Storage storage;
    const void* address;
    size_t nbytes;
    c10::Stream home;
    std::vector<c10::Stream> users{};
    std::vector<Event> done{};  // Once it is dead: one for each user.
  };

  const size_t bound_;
  std::unordered_map<const c10::StorageImpl*, Held> live_;
  std::deque<Held> dead_;
  size_t dead_bytes_ = 0;
};

}  // namespace memkit::streams
