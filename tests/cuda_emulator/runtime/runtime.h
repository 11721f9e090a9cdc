// A CUDA runtime made of host threads, preloaded in front of a CUDA build of torch.
//
// A stream is a worker thread, and copies on page-locked memory are really asynchronous. Torch's own CUDA allocators,
// copy path and streams run unchanged on it. It runs no kernels: `kernels.py` has stand-ins, which report here what
// they read and write.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

// One lock and one condition for everything: simple to trust, and speed is not measured here.
using Lock = std::unique_lock<std::mutex>;
inline std::mutex& mutex = *new std::mutex;
inline std::condition_variable& changed = *new std::condition_variable;

// --- device.cpp

cudaError_t fail(cudaError_t error);
// CUDA belongs to the process that first used it: in a forked child, calls fail.
bool forked();
// A device gets its context from the first call that needs one while it is current. All devices share one memory.
void open_context();
inline thread_local int current_device = 0;
// False in benchmarks of the host's own work, which the checks would add to.
bool strict();

inline std::atomic<long> host_syncs, pageable_copies, pinned_copies, registrations, uploaded_bytes, downloaded_bytes;
inline thread_local long thread_syncs = 0;

// --- races.cpp. All under the lock.

// For each stream, how many of its steps are known to come first.
struct VectorClock {
  uint64_t at(size_t stream) const { return stream < steps.size() ? steps[stream] : 0; }
  void join(const VectorClock& other);
  bool covers(const VectorClock& other) const;

  std::vector<uint64_t> steps;
};

// What the host has waited for. Its threads share one, since they synchronize in ways that cannot be seen from here.
inline VectorClock& host_clock = *new VectorClock;

// By the stream's latest step. Reports a race with any earlier access that is not ordered before it.
void note_access(const CUstream_st& stream, const void* address, size_t size, bool writes, const std::string& what);
void forget_accesses(const void* address, size_t size);
void report_race(const std::string& text);

// --- clock.cpp. All under the lock.

// The engines, and the calling threads.
enum Lane { kKernels, kUploads, kDownloads, kDisk, kHost, kLanes };
// The simulated times at which a thread marked a point in a stream, and at which the stream got there.
struct Moment {
  double recorded = 0, reached = 0;
};

bool has_clock();
Moment moment_of(const CUstream_st& stream);
bool is_reached(Moment event);
void time_copy(CUstream_st& stream, Lane lane, const void* to, const void* from, size_t size);
void time_stream_wait(CUstream_st& stream, Moment event);
void time_host_wait(Moment event);

// --- streams.cpp

// A graph is the work that one stream was given while it captured.
struct CUgraph_st {
  std::vector<std::function<void(CUstream_st*)>> work;
  bool invalidated = false;
  unsigned long long id = 0;
};

// As in CUDA's global capture mode, a call that might synchronize fails on every thread and spoils the capture.
bool breaks_capture();

struct CUstream_st {
  // Under the lock. A step comes after all that the host has waited for.
  void begin_step();
  void push(std::function<void()> job);
  void serve();

  const size_t id;
  VectorClock clock{};
  CUgraph_st* graph = nullptr;
  std::deque<std::function<void()>> work{};
  uint64_t queued = 0, finished = 0;
  uint64_t caught_up = 0;  // Steps that queries call finished, though the host has not waited for them.
  int polls = 0;
  double time = 0;  // On the simulated clock, the end of what it has been given.
  bool started = false, held = false;
};

CUstream_st* resolve(cudaStream_t stream);

// --- memory.cpp

// Where the bytes of a device address really are. Any other address stays as it is.
char* readable(const void* address);
// Under the lock. Unregistered unless the whole range has one type.
cudaMemoryType type_of(const void* address, size_t size = 1);
size_t bytes_of(cudaMemoryType type);
size_t limit_of(cudaMemoryType type);

// --- copies.cpp

// Under the lock, once the host has waited for more.
void finish_known_copies();
