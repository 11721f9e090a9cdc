// The one reading of a peak that budgets and replay use, with the same meaning on every device.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <thread>

#include "torch/meter/host_watch.h"

namespace memkit::meter {

// The bytes that tensors and kernels have asked for on one device since the meter was made, and not given back.
//
// It hears of each block, so its peak is exact, and the allocator's own statistics stay the user's. An accelerator's
// allocator that reports no blocks, such as cudaMallocAsync, is polled: then a kernel's workspace shows only when it
// sets a new record for the process.
class Meter final : BlockWatcher {
 public:
  // Its own are the thread that makes it, autograd's, and the workers of kernels, which run no Python.
  enum Threads { kAllThreads, kOwnThread };

  explicit Meter(c10::Device device, Threads threads = kAllThreads);
  Meter(const Meter&) = delete;
  ~Meter();

  // For a backward pass that another thread runs.
  void add_this_thread() { second_thread_ = std::this_thread::get_id(); }
  int64_t current() const;
  // The most since the last call.
  int64_t take_peak();
  // The most since the meter was made, of what was really there.
  int64_t highest() const { return highest_; }
  // The next peak counts these bytes, which have just been freed to make room, as if they were still there.
  void overlook(int64_t nbytes) { overlooked_ += nbytes; }
  // The same device's meters leave out what `allocate` allocates on this thread: it is another budget's, or nobody's.
  static void leave_out(c10::Device device, c10::function_ref<void()> allocate);
  // How many such calls this thread is in.
  static int leaving_out_depth();
  // A block has become the memory of a cell. Plans are made as if the pool moved nothing, so from now on the meters
  // that count the block count `cell` in its place, wherever the bytes are. Returns whether any does.
  static bool rename(c10::Device device, const void* block, const void* cell);
  // They count a cell that no block has become, since it starts out absent.
  static void count(c10::Device device, const void* cell, size_t nbytes);
  // The cell has died, or has become state, which outlives the pass.
  static void forget(c10::Device device, const void* cell, size_t nbytes);

 private:
  static void tell_all(c10::Device device, c10::function_ref<void(Meter&)> tell);
  bool counts_this_thread() const;
  void allocated(const void* block, size_t nbytes) override;
  void freed(const void* block, size_t nbytes) override;

  const c10::Device device_;
  const bool polled_;
  const Threads threads_;
  const std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<std::thread::id> second_thread_;
  std::atomic<int64_t> current_ = 0, peak_ = 0, highest_ = 0, overlooked_ = 0;
  ska::flat_hash_set<const void*> blocks_;
  int64_t start_ = 0, record_ = 0;  // If it is polled.
};

}  // namespace memkit::meter
