#include "core/dirty_pages.h"

#include <fcntl.h>

namespace memkit {

// A file system that cannot do this has no page cache to speak of, so errors are of no interest.
void DirtyPages::add(int descriptor, Span span) {
  std::lock_guard lock(mutex_);
  const size_t before = dirty_.total;
  dirty_.remove(span);
  dirty_.add(span);
  if (dirty_.total > before) waiting_.push_back(span);
  for (; dirty_.total > most / 2 && !waiting_.empty(); waiting_.pop_front()) {
    const Span oldest = started_.emplace_back(waiting_.front());
    sync_file_range(descriptor, oldest.begin, oldest.end - oldest.begin, SYNC_FILE_RANGE_WRITE);
    dirty_.remove(oldest);
    started_bytes_ += oldest.end - oldest.begin;
  }
  for (; started_bytes_ > most / 2; started_.pop_front()) {
    const auto [begin, end] = started_.front();
    sync_file_range(descriptor, begin, end - begin, SYNC_FILE_RANGE_WAIT_BEFORE);
    started_bytes_ -= end - begin;
  }
}

}  // namespace memkit
