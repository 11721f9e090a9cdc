// Bounds how much of what was written to a file is in memory alone. A container is charged for those pages, and cannot
// get them back in time when it runs short.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "core/spans.h"

namespace memkit {

class DirtyPages {
 public:
  // For each file.
  static inline std::atomic<size_t> most = SIZE_MAX;

  // After a write. Beyond half of `most`, the oldest spans start for the disk, and beyond all of it this waits for
  // them.
  void add(int descriptor, Span span);

 private:
  std::mutex mutex_;
  Spans dirty_;
  std::deque<Span> waiting_, started_;
  size_t started_bytes_ = 0;
};

}  // namespace memkit
