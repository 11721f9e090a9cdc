// The race check. It asks whether two accesses are ordered, by a stream, an event or a wait of the host, and not what
// happened to run first. So it finds a missing wait or `record_stream` on every run, with no stalled stream.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>
#include <utility>

#include "runtime.h"

namespace {

constexpr int kExitStatus = 66;  // As ThreadSanitizer's.
constexpr size_t kLongestReport = 4000;

struct Access {
  size_t stream;
  uint64_t step;
  std::string what;
};

// Bytes that have one history.
struct Span {
  uintptr_t end;
  std::optional<Access> write{};
  std::vector<Access> reads{};  // Since the write: each stream's latest.
};

auto& spans = *new std::map<uintptr_t, Span>;
auto& unclaimed = *new std::string;

void split_at(uintptr_t address) {
  auto after = spans.lower_bound(address);
  if (after == spans.begin() || std::prev(after)->second.end <= address) return;
  Span& before = std::prev(after)->second;
  spans.emplace(address, before);
  before.end = address;
}

// The spans that make up exactly this range.
auto cover(uintptr_t begin, uintptr_t end) {
  split_at(begin), split_at(end);
  for (uintptr_t at = begin; at < end;) {
    auto next = spans.lower_bound(at);
    if (next == spans.end() || next->first > at)
      next = spans.emplace(at, Span{next == spans.end() ? end : std::min(end, next->first)}).first;
    at = next->second.end;
  }
  return std::pair(spans.find(begin), spans.lower_bound(end));
}

// A race that no test has asked about fails the process.
[[gnu::destructor]] void fail_on_unclaimed_races() {
  if (unclaimed.empty() || forked()) return;
  fprintf(stderr, "The CUDA emulator found races:\n%s", unclaimed.c_str());
  fflush(nullptr);
  _exit(kExitStatus);
}

}  // namespace

void VectorClock::join(const VectorClock& other) {
  steps.resize(std::max(steps.size(), other.steps.size()));
  for (size_t stream = 0; stream < other.steps.size(); ++stream)
    steps[stream] = std::max(steps[stream], other.steps[stream]);
}

bool VectorClock::covers(const VectorClock& other) const {
  for (size_t stream = 0; stream < other.steps.size(); ++stream)
    if (at(stream) < other.steps[stream]) return false;
  return true;
}

void note_access(const CUstream_st& stream, const void* address, size_t size, bool writes, const std::string& what) {
  if (size == 0 || !strict()) return;
  const Access access{stream.id, stream.clock.at(stream.id), what};
  auto check = [&](const Access& earlier, const char* verb) {
    if (stream.clock.at(earlier.stream) >= earlier.step) return;
    report_race(what + " on stream " + std::to_string(stream.id) + (writes ? " writes" : " reads") + " memory that " +
                earlier.what + " on stream " + std::to_string(earlier.stream) + " may still be " + verb);
  };
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const auto [first, last] = cover(begin, begin + size);
  for (auto at = first; at != last; ++at) {
    Span& span = at->second;
    if (span.write) check(*span.write, "writing");
    if (writes) {
      for (const auto& read : span.reads) check(read, "reading");
    } else {
      std::erase_if(span.reads, [&](const Access& read) { return read.stream == stream.id; });
      span.reads.push_back(access);
    }
  }
  if (writes) spans.emplace_hint(spans.erase(first, last), begin, Span{begin + size, access});
}

void forget_accesses(const void* address, size_t size) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const auto [first, last] = cover(begin, begin + size);
  spans.erase(first, last);
}

void report_race(const std::string& text) {
  if (unclaimed.size() < kLongestReport && unclaimed.find(text) == unclaimed.npos) unclaimed += text + "\n";
}

extern "C" {

// The races since the last call, one on each line.
const char* emulator_take_races() {
  thread_local std::string taken;
  Lock lock(mutex);
  return (taken = std::exchange(unclaimed, {})).c_str();
}

// A stand-in kernel, which is about to run on the calling thread. `ranges` has an address, a size and whether it is
// written, for each tensor. Waiting for the stream here teaches the host nothing.
void emulator_kernel(cudaStream_t handle, int device, const char* name, const uint64_t* ranges, int count) {
  const int outer = std::exchange(current_device, device);
  auto* stream = resolve(handle);
  current_device = outer;
  Lock lock(mutex);
  if (stream->graph) return;
  changed.wait(lock, [&, ticket = stream->queued] { return stream->finished >= ticket; });
  stream->begin_step();
  for (const auto* range = ranges; range < ranges + 3 * count; range += 3)
    note_access(*stream, reinterpret_cast<const void*>(range[0]), range[1], range[2], name);
}

}  // extern "C"
