// The caching allocator keeps each segment for one stream. Listing them is slow, so the list is kept until the
// allocator's counts show that it has taken or given back a segment.
#include "torch/streams/segments.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <map>

#include "torch/locks.h"

namespace memkit::streams {
namespace {

struct Listing {
  int64_t taken = -1, given_back = -1;
  std::map<uintptr_t, Segment> by_end{};

  std::optional<c10::Stream> find(uintptr_t address) const {
    auto found = by_end.upper_bound(address);
    return found != by_end.end() && found->second.address <= address ? std::optional(found->second.stream)
                                                                     : std::nullopt;
  }
};

auto& listings = *new std::map<c10::DeviceIndex, Listing>;
auto& list_segments = *new std::function<std::vector<Segment>()>;

}  // namespace

void set_segment_lister(std::function<std::vector<Segment>()> lister) { list_segments = std::move(lister); }

std::optional<c10::Stream> allocation_stream(const c10::Storage& storage) {
  if (!list_segments) return std::nullopt;
  const auto address = reinterpret_cast<uintptr_t>(storage.data());
  const auto device = storage.device();
  std::lock_guard lock(locks::segments);
  const auto counts = at::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  auto& listing = listings[device.index()];
  if (counts.num_device_free == listing.given_back)
    if (auto stream = listing.find(address); stream || counts.num_device_alloc == listing.taken) return stream;
  Listing fresh{counts.num_device_alloc, counts.num_device_free};
  for (const auto& segment : list_segments()) fresh.by_end.emplace(segment.address + segment.size, segment);
  return (listing = std::move(fresh)).find(address);
}

}  // namespace memkit::streams
