// A pool of host memory that devices copy from and to. It knows no device: memory and fences come from outside.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <vector>

namespace memkit {

class MemorySource {
 public:
  virtual ~MemorySource() = default;
  // Page-aligned memory, or null if there is none to be had.
  virtual void* acquire(size_t size) = 0;
  virtual void release(void* memory, size_t size) noexcept = 0;
};

struct StreamId {
  int64_t device, id;
  auto operator<=>(const StreamId&) const = default;
};

// A point in a stream's work.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual bool passed() noexcept = 0;
};

class FenceSource {
 public:
  virtual ~FenceSource() = default;
  // A fence behind everything that is queued on the stream now, or null if the stream is out of reach.
  virtual std::unique_ptr<Fence> place(StreamId stream) noexcept = 0;
};

struct Counter {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;
  void add(int64_t amount);
};

struct Timing {
  int64_t total = 0, max = 0, min = 0, count = 0;  // In microseconds.
  void add(int64_t duration);
};

struct PoolStats {
  Counter slabs, slab_bytes;    // Taken from the source.
  Counter blocks, block_bytes;  // Handed out, or waiting for a fence.
  size_t waiting_bytes = 0;
  Timing acquire_time, release_time;
};

struct LimitReached : std::runtime_error {
  LimitReached(size_t request, size_t limit, const PoolStats& stats);
};

// Best fit in slabs, with splitting and merging. Safe under threads; no lock is held while the source works.
class BlockPool {
 public:
  static constexpr size_t kAlignment = 512;
  static constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();

  BlockPool(MemorySource& memory, FenceSource& fences) : memory_(memory), fences_(fences) {}
  ~BlockPool();

  // Null if the source refuses. Throws LimitReached if the limit does, after giving back what is cached.
  void* allocate(size_t size);
  // Drops one hold on the block around `address`. After the last, the block waits for every stream that used it.
  void free(const void* address) noexcept;

  // Treats someone else's memory as a block with one hold. Once it could be reused, `owner` is dropped instead, with
  // the pool's lock held. The statistics and the limit leave it out.
  void adopt(void* address, size_t size, std::shared_ptr<void> owner);

  // These return false if `address` is in no block that is handed out.
  bool hold(const void* address);
  bool record_use(const void* address, StreamId stream);

  // Makes sure that `size` bytes are free in one piece. False if the source refuses.
  bool reserve(size_t size);
  // Frees the blocks whose fences have passed, as allocating does by itself.
  void collect();
  void empty_cache();
  void set_limit(size_t limit);
  PoolStats stats();
  // Throws std::logic_error if the books do not add up.
  void check_invariants();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Block {
    char* slab;
    size_t size;
    bool is_free = true;
    int holds = 0;
    int fences_ahead = 0;
    std::vector<StreamId> streams{};
    std::shared_ptr<void> owner{};  // Only if it is adopted.
  };
  using Blocks = std::map<char*, Block>;

  struct Wait {
    std::unique_ptr<Fence> fence;
    Blocks::iterator block;
  };

  Blocks::iterator find_held(const void* address);
  Blocks::iterator best_fit(size_t size);
  Blocks::iterator grow(Lock& lock, size_t size, size_t preferred);
  size_t slab_size_for(size_t size);
  void release_free_slabs(Lock& lock, size_t target);
  void collect_passed();
  void make_free(Blocks::iterator block);

  MemorySource& memory_;
  FenceSource& fences_;
  std::mutex mutex_;
  Blocks blocks_;
  std::set<std::pair<size_t, char*>> free_;
  std::map<char*, size_t> slabs_;
  std::map<StreamId, std::deque<Wait>> waits_;  // A queue for each stream, so a stuck one holds back only its own.
  std::set<size_t> missed_sizes_;
  size_t limit_ = kNoLimit;
  size_t promised_ = 0;  // Slab bytes, with those that the source is still working on.
  PoolStats stats_;
};

}  // namespace memkit
