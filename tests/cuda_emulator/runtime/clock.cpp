// A simulated clock. It only keeps accounts: the work itself runs as it does without one.
//
// Work begins once its thread has issued it, its stream has reached it, and its engine is free. The threads that launch
// kernels share one time, since they take turns. Any other has its own, which is never earlier than theirs. A thread
// that waits for another cannot be seen doing so, but its next call shows it: it cannot use an event before that was
// recorded, or memory or a part of a file before the disk was done with it.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <utility>

#include "runtime.h"

namespace {

// In bytes a second, and in seconds. `clock.py` has the same two structures.
struct Rates {
  double link, memory, disk_read, disk_write, launch, wait;
};
struct Period {
  int lane;
  double begin, end;
  int64_t bytes;
  char name[48];
};

std::atomic<bool> is_running = false;
Rates rates;
double launchers_time = 0, latest = 0;
thread_local double own_time = 0;
thread_local bool launches = false;
auto& timeline = *new std::vector<Period>;
auto* const busy = new std::map<double, double>[kLanes];  // Each engine's periods of work, from begin to end.
auto& filed = *new std::map<uintptr_t, std::pair<uintptr_t, double>>;  // Ranges, and when the disk was done with each.

double& thread_time() { return launches ? launchers_time : own_time = std::max(own_time, launchers_time); }

void note(Lane lane, double begin, double end, size_t bytes, const char* name) {
  auto& period = timeline.emplace_back(Period{lane, begin, end, int64_t(bytes), {}});
  snprintf(period.name, sizeof period.name, "%s", name);
  latest = std::max(latest, end);
}

// Work is not booked in the order of its times, so it fills the gaps that earlier bookings have left. Returns its end.
double book(Lane lane, double time, double seconds, size_t bytes, const char* name) {
  auto& periods = busy[lane];
  do {
    auto next = periods.upper_bound(time);
    const bool joins = next != periods.begin() && std::prev(next)->second >= time;
    const auto period = joins ? std::prev(next) : periods.emplace(time, time).first;
    const double begin = period->second, gap = next == periods.end() ? seconds : next->first - begin;
    time = period->second = begin + std::min(seconds, gap);
    if (next != periods.end() && gap <= seconds) {
      period->second = next->second;
      periods.erase(next);
    }
    if (gap > 0) note(lane, begin, time, std::exchange(bytes, 0), name);
    seconds -= gap;
  } while (seconds > 0);
  return time;
}

void wait_for_thread(double time) {
  if (time <= thread_time()) return;
  if (launches) note(kHost, launchers_time, time, 0, "disk");
  thread_time() = time;
}

void wait_for_disk(uintptr_t begin, size_t size) {
  auto range = filed.upper_bound(begin);
  if (range != filed.begin()) --range;
  for (; range != filed.end() && range->first < begin + size; ++range)
    if (range->second.first > begin) wait_for_thread(range->second.second);
}

void note_filed(uintptr_t begin, size_t size) {
  filed.erase(filed.lower_bound(begin), filed.lower_bound(begin + size));
  filed[begin] = {begin + size, thread_time()};
}

// There is no page cache.
ssize_t time_file(bool writes, int descriptor, const void* memory, off_t offset, ssize_t size) {
  if (!is_running || size <= 0 || forked()) return size;
  Lock lock(mutex);
  const uintptr_t places[] = {uintptr_t(memory), (uintptr_t(descriptor + 1) << 48) + offset};
  for (auto place : places) wait_for_disk(place, size);
  const double seconds = size / (writes ? rates.disk_write : rates.disk_read);
  wait_for_thread(book(kDisk, thread_time(), seconds, size, writes ? "write" : "read"));
  for (auto place : places) note_filed(place, size);
  return size;
}

void time_work(CUstream_st& stream, Lane lane, double seconds, size_t bytes, const char* name) {
  stream.time = book(lane, std::max(stream.time, thread_time() += rates.launch), seconds, bytes, name);
}

}  // namespace

void time_copy(CUstream_st& stream, Lane lane, const void* to, const void* from, size_t size) {
  if (!is_running) return;
  for (const void* memory : {to, from}) wait_for_disk(uintptr_t(memory), size);
  time_work(stream, lane, lane == kKernels ? 2 * size / rates.memory : size / rates.link, size, "copy");
}

Moment moment_of(const CUstream_st& stream) { return {thread_time(), std::max(stream.time, thread_time())}; }

void time_stream_wait(CUstream_st& stream, Moment event) {
  if (!is_running) return;
  wait_for_thread(event.recorded);
  stream.time = std::max(stream.time, event.reached);
}

void time_host_wait(Moment event) {
  if (!is_running) return;
  const double begin = thread_time();
  thread_time() = std::max(begin, event.reached) + rates.wait;
  if (launches) note(kHost, begin, launchers_time, 0, "device");
}

bool is_reached(Moment event) { return event.reached <= thread_time(); }
bool has_clock() { return is_running; }

extern "C" {

// With null it stops. Either way, all threads go on from the end of all work. Returns that time.
double emulator_set_clock(const Rates* given) {
  Lock lock(mutex);
  if (given) rates = *given, timeline.clear();
  is_running = given;
  launches = true;
  return launchers_time = latest = std::max(latest, launchers_time);
}

void emulator_time_kernel(cudaStream_t handle, const char* name, double seconds) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  launches = true;
  time_work(*stream, kKernels, seconds, 0, name);
}

// Valid while the clock is stopped.
const Period* emulator_spans(size_t* count) { return *count = timeline.size(), timeline.data(); }

ssize_t pread(int descriptor, void* memory, size_t size, off_t offset) {
  static const auto next = reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"));
  return time_file(false, descriptor, memory, offset, next(descriptor, memory, size, offset));
}

ssize_t pwrite(int descriptor, const void* memory, size_t size, off_t offset) {
  static const auto next = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, "pwrite"));
  return time_file(true, descriptor, memory, offset, next(descriptor, memory, size, offset));
}

ssize_t pread64(int descriptor, void* memory, size_t size, off_t offset) {
  return pread(descriptor, memory, size, offset);
}
ssize_t pwrite64(int descriptor, const void* memory, size_t size, off_t offset) {
  return pwrite(descriptor, memory, size, offset);
}

}  // extern "C"
