// Which stream a block of device memory belongs to.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>
#include <vector>

namespace memkit::streams {

struct Segment {
  uintptr_t address;
  size_t size;
  c10::Stream stream;
};

// Only the backend's own library can list its allocator's segments, so Python does it.
void set_segment_lister(std::function<std::vector<Segment>()> lister);

// Nothing for memory that is not the caching allocator's.
std::optional<c10::Stream> allocation_stream(const c10::Storage& storage);

}  // namespace memkit::streams
