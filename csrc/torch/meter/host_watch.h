// Seeing every allocation of CPU tensor memory, kernel workspace included, on every thread.
//
// Torch reports allocations only to its profiler, of which a thread can have one. So the CPU allocator is wrapped.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace memkit::meter {

// Hears of the blocks that are born while it is watching. The calls come under one lock, and must not allocate tensors.
class BlockWatcher {
 public:
  virtual void allocated(const void* block, size_t nbytes) = 0;
  virtual void freed(const void* block, size_t nbytes) = 0;

 protected:
  ~BlockWatcher() = default;
};

void start_watching(BlockWatcher& watcher);
void stop_watching(BlockWatcher& watcher);

// For the blocks that do not come from the CPU's allocator and count as if they did: a dry run's.
void report_allocated(void* block, size_t nbytes);
void report_freed(void* block);

// While one lives, large CPU blocks come from an arena, so that the process's memory follows what tensors take.
class ArenaUse {
 public:
  // Those of every thread, or only those that are taken under `ThisThread`.
  explicit ArenaUse(bool serves_all);
  ArenaUse(const ArenaUse&) = delete;
  ~ArenaUse();

  // Its owner may take this much more than is in use now. Free pages stay resident up to the most that any expects.
  void expect(size_t nbytes);
  // Bytes that are mapped from files take the place of pages.
  static void count_mapped(int64_t change);
  static bool is_serving();

  struct ThisThread {
    ThisThread();
    ~ThisThread();
  };

 private:
  const bool serves_all_;
};

// What may be freed to make room: all that can be, or only what no plan counts on.
enum class Giving { kAll, kUnplanned };

// While it lives, `make_room` is called before each of this thread's allocations, and may free tensors.
class BeforeHostAllocation {
 public:
  BeforeHostAllocation();
  BeforeHostAllocation(const BeforeHostAllocation&) = delete;
  virtual void make_room(size_t nbytes, Giving giving) = 0;

 protected:
  ~BeforeHostAllocation();
  // Passes the request on to the one that this one hides, if any.
  void ask_outer(size_t nbytes, Giving giving) const {
    if (outer_) outer_->make_room(nbytes, giving);
  }

 private:
  BeforeHostAllocation* outer_;
};

// Memory that is to be used in the place of the allocator's, for as long as this lives. No watcher hears of it.
using Loan = std::shared_ptr<void>;

// While it lives, `reserve` is called before each of this thread's allocations on the CPU, and on each accelerator
// for which `hear_before_device_allocations` has been called. It may raise, and then nothing is allocated. It
// returns null if the allocator is to be asked.
class Payer {
 public:
  Payer(const Payer&) = delete;
  static Loan tell_this_threads(c10::Device device, size_t nbytes);
  // `reserve` is called in the same way on every thread, after that thread's payer. Null ends that.
  static void tell_of_all_threads(Loan (*reserve)(c10::Device device, size_t nbytes));

 protected:
  Payer();
  ~Payer();
  virtual Loan reserve(c10::Device device, size_t nbytes) = 0;

 private:
  Payer* const outer_;
};

// Tells this thread's `BeforeHostAllocation`, as if the thread were about to allocate.
void make_room_on_this_thread(size_t nbytes, Giving giving = Giving::kAll);

}  // namespace memkit::meter
