// One contract for every source of memory, and a stress test. With an argument, the stress test runs with fences that
// pass too early, and must fail.
#include "core/block_pool.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <random>
#include <thread>

#include "check.h"
#include "core/mapped_memory.h"

using namespace memkit;

constexpr size_t kMiB = 1 << 20;

struct HeapMemory : MemorySource {
  void* acquire(size_t size) override { return std::aligned_alloc(4096, size); }
  void release(void* memory, size_t) noexcept override { std::free(memory); }
};

// Slabs that lie back to back, to tempt the pool into merging them.
struct AdjacentMemory : MemorySource {
  static constexpr size_t kSize = size_t{16} << 30;
  char* base = static_cast<char*>(
      mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::atomic<size_t> used = 0;

  ~AdjacentMemory() override { munmap(base, kSize); }
  void* acquire(size_t size) override {
    size_t offset = used.fetch_add(size);
    return offset + size <= kSize ? base + offset : nullptr;
  }
  void release(void* memory, size_t size) noexcept override { madvise(memory, size, MADV_DONTNEED); }
};

struct Driver : PageLock {
  std::mutex mutex;
  std::set<void*> locked;
  size_t largest = BlockPool::kNoLimit;

  ~Driver() override { CHECK(locked.empty()); }
  bool lock(void* memory, size_t size) noexcept override {
    std::lock_guard guard(mutex);
    return size <= largest && locked.insert(memory).second;
  }
  void unlock(void* memory) noexcept override {
    std::lock_guard guard(mutex);
    CHECK(locked.erase(memory) == 1);
  }
};

// Streams whose work runs only when the test says so.
struct Streams : FenceSource {
  struct Stream {
    std::mutex mutex;
    std::deque<std::function<void()>> work;
    std::atomic<int> queued = 0, finished = 0;
  } streams[3];
  bool pass_early = false;

  struct Ticket : Fence {
    Ticket(Stream& stream, int number) : stream(stream), number(number) {}
    bool passed() noexcept override { return stream.finished >= number; }
    Stream& stream;
    int number;
  };

  std::unique_ptr<Fence> place(StreamId id) noexcept override {
    return std::make_unique<Ticket>(streams[id.id], pass_early ? 0 : streams[id.id].queued.load());
  }
  void push(int id, std::function<void()> job = [] {}) {
    std::lock_guard guard(streams[id].mutex);
    streams[id].work.push_back(std::move(job));
    ++streams[id].queued;
  }
  void run(int id) {
    std::lock_guard guard(streams[id].mutex);
    for (auto& work = streams[id].work; !work.empty(); work.pop_front(), ++streams[id].finished) work.front()();
  }
};

static char* take(BlockPool& pool, size_t size) { return static_cast<char*>(pool.allocate(size)); }
static size_t locked(BlockPool& pool) { return pool.stats().slab_bytes.current; }

static bool refused(BlockPool& pool, size_t size) try {
  pool.allocate(size);
  return false;
} catch (const LimitReached&) {
  return true;
}

static void takes_the_best_fit_and_merges_neighbours(BlockPool& pool, Streams&) {
  char* blocks[5];
  for (int i = 0; i < 5; ++i) blocks[i] = take(pool, i == 0 ? 3000 : 1000);
  CHECK(reinterpret_cast<uintptr_t>(blocks[1]) % BlockPool::kAlignment == 0);
  pool.free(blocks[0]);
  pool.free(blocks[3]);
  CHECK(take(pool, 1000) == blocks[3]);
  for (int i : {1, 3, 2}) pool.free(blocks[i]);
  CHECK(take(pool, 6000) == blocks[0]);
}

static void never_merges_across_slabs(BlockPool& pool, Streams&) {
  for (char* block : {take(pool, 64 * kMiB), take(pool, 64 * kMiB)}) pool.free(block);
  take(pool, 100 * kMiB);
  CHECK(locked(pool) == 228 * kMiB);
  pool.empty_cache();
  CHECK(locked(pool) == 100 * kMiB);
}

static void a_repeated_size_wastes_one_slab_at_most(BlockPool& pool, Streams&) {
  for (int i = 0; i < 10; ++i) take(pool, 40 * kMiB);
  CHECK(locked(pool) == (64 + 9 * 40) * kMiB);
}

static void waits_for_every_stream_and_every_hold(BlockPool& pool, Streams& streams) {
  char* block = take(pool, 1024);
  CHECK(pool.hold(block + 5) && !pool.hold(block + 1024) && !pool.record_use(&pool, {0, 0}));
  for (int id : {0, 1}) {
    CHECK(pool.record_use(block + 1023, {0, id}));
    streams.push(id);
  }
  pool.free(block);
  CHECK(pool.stats().waiting_bytes == 0);
  pool.free(block);
  streams.run(1);
  pool.empty_cache();
  CHECK(pool.stats().waiting_bytes == 1024 && take(pool, 1024) != block);
  streams.run(0);
  CHECK(take(pool, 1024) == block);
}

static void a_stuck_stream_holds_only_its_own(BlockPool& pool, Streams& streams) {
  char* blocks[] = {take(pool, 512), take(pool, 512)};
  for (int id : {0, 1}) {
    pool.record_use(blocks[id], {0, id});
    streams.push(id);
    pool.free(blocks[id]);
  }
  streams.run(1);
  CHECK(take(pool, 512) == blocks[1]);
}

static void lets_go_of_adopted_memory_once_its_copies_finish(BlockPool& pool, Streams& streams) {
  auto memory = std::make_shared<std::array<char, 100>>();
  pool.adopt(memory.get(), 100, memory);
  CHECK(pool.record_use(&memory->back(), {0, 0}));
  streams.push(0);
  pool.free(memory.get());
  pool.check_invariants();
  CHECK(pool.stats().block_bytes.current == 0 && memory.use_count() == 2);
  streams.run(0);
  CHECK(pool.stats().waiting_bytes == 0 && memory.use_count() == 1);
}

static void keeps_to_its_limit(BlockPool& pool, Streams&) {
  CHECK(pool.reserve(8 * kMiB) && pool.reserve(8 * kMiB) && locked(pool) == 8 * kMiB);
  pool.set_limit(10 * kMiB);
  CHECK(refused(pool, 11 * kMiB) && locked(pool) == 8 * kMiB);
  char* block = take(pool, 9 * kMiB);
  CHECK(locked(pool) == 10 * kMiB && refused(pool, 2 * kMiB) && take(pool, kMiB) == block + 9 * kMiB);
  CHECK(pool.stats().slab_bytes.peak == 10 * kMiB && !pool.allocate(BlockPool::kNoLimit));
}

// Each block is filled with one byte, which its owner checks before freeing it and its "copies" check when they run.
static void survives_threads_that_pass_blocks_around(BlockPool& pool, Streams& streams) {
  struct Filled {
    char* data;
    size_t size;
    char byte;
    void check() const {
      for (size_t i = 0; i < size; i += 509) CHECK(data[i] == byte);
      CHECK(data[size - 1] == byte);
    }
  };
  std::mutex mutex;
  std::vector<Filled> shared;
  pool.set_limit(24 * kMiB);
  auto work = [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 3000; ++round) {
      Filled block{nullptr, 1 + random() % (size_t{1} << random() % (round % 100 ? 15 : 23)), char(random())};
      try {
        block.data = take(pool, block.size);
      } catch (const LimitReached&) {
      }
      if (block.data) {
        std::memset(block.data, block.byte, block.size);
        std::lock_guard guard(mutex);
        shared.push_back(block);
        std::swap(shared.back(), shared[random() % shared.size()]);
        if (shared.size() < 50) continue;
        block = shared.back();
        shared.pop_back();
      }
      for (int copies = block.data ? random() % 3 : 0; copies > 0; --copies) {
        int id = random() % 3;
        streams.push(id, [block] { block.check(); });
        CHECK(pool.record_use(block.data + random() % block.size, {0, id}));
      }
      if (block.data) block.check(), pool.free(block.data);
      if (random() % 10 == 0) streams.run(random() % 3);
      if (random() % 100 == 0) pool.empty_cache(), pool.check_invariants();
    }
  };
  std::vector<std::thread> threads;
  for (int seed = 0; seed < 4; ++seed) threads.emplace_back(work, seed);
  for (auto& thread : threads) thread.join();
  for (const auto& block : shared) pool.free(block.data);
  for (int id = 0; id < 3; ++id) streams.run(id);
  pool.empty_cache();
  CHECK(locked(pool) == 0 && pool.stats().slab_bytes.peak <= int64_t{24 * kMiB});
}

static void takes_less_when_the_source_refuses() {
  Driver driver;
  MappedMemory mapped;
  LockedMemory memory(mapped, driver);
  Streams streams;
  BlockPool pool(memory, streams);
  driver.largest = 5 * kMiB;
  CHECK(take(pool, 4 * kMiB) && !take(pool, 6 * kMiB) && !pool.reserve(6 * kMiB) && locked(pool) == 4 * kMiB);
}

int main(int argc, char**) {
  HeapMemory heap;
  if (argc > 1) {
    Streams streams;
    streams.pass_early = true;
    BlockPool pool(heap, streams);
    survives_threads_that_pass_blocks_around(pool, streams);
    return 0;
  }
  AdjacentMemory adjacent;
  MappedMemory mapped;
  Driver driver;
  LockedMemory page_locked(mapped, driver);
  for (MemorySource* memory : std::initializer_list<MemorySource*>{&heap, &adjacent, &mapped, &page_locked}) {
    for (auto test : {takes_the_best_fit_and_merges_neighbours, never_merges_across_slabs,
                      a_repeated_size_wastes_one_slab_at_most, waits_for_every_stream_and_every_hold,
                      a_stuck_stream_holds_only_its_own, lets_go_of_adopted_memory_once_its_copies_finish,
                      keeps_to_its_limit, survives_threads_that_pass_blocks_around}) {
      Streams streams;
      BlockPool pool(*memory, streams);
      test(pool, streams);
      pool.check_invariants();
    }
  }
  takes_less_when_the_source_refuses();
}
