#include "torch/meter/host_watch.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>

#include "core/arena.h"
#include "torch/locks.h"

namespace memkit::meter {
namespace {

struct Block {
  size_t nbytes;
  uint64_t serial;
};

struct Watch {
  BlockWatcher* watcher;
  uint64_t first_serial;
};

// Never destroyed: tensors die after static destructors have run.
struct Watches {
  std::atomic<bool> any = false;
  std::vector<Watch> all;
  ska::flat_hash_map<void*, Block> blocks;
  uint64_t next_serial = 0;
}& watches = *new Watches;

// Smaller blocks leave holes that the C library's heap reuses well.
constexpr size_t kSmallestArenaBlock = 64 << 10;

Arena& arena = *new Arena;
auto& expected_levels = *new std::map<const ArenaUse*, size_t>;
int64_t mapped_bytes = 0;
std::atomic<int> arena_users = 0, users_for_all = 0;
thread_local int wants_arena = 0;
std::atomic<bool> arena_has_blocks = false;

void limit_arena() {
  int64_t level = 0;
  for (const auto& [use, expected] : expected_levels) level = std::max<int64_t>(level, expected);
  arena.set_limit(expected_levels.empty() ? 0 : std::max<int64_t>(level - mapped_bytes, 1));
}

void* allocate_in_arena(size_t nbytes) {
  if (nbytes < kSmallestArenaBlock || !ArenaUse::is_serving()) return nullptr;
  void* block = (std::lock_guard(locks::arena), arena_has_blocks = true, arena.allocate(nbytes));
  if (block) c10::profiledCPUMemoryReporter().New(block, nbytes);
  return block;
}

bool free_in_arena(void* block) {
  constexpr uintptr_t kSmallestPage = 4096;
  if (!arena_has_blocks || reinterpret_cast<uintptr_t>(block) % kSmallestPage) return false;
  if (std::lock_guard lock(locks::arena); !arena.owns(block)) return false;
  c10::profiledCPUMemoryReporter().Delete(block);
  std::lock_guard lock(locks::arena);
  arena.free(block);
  arena_has_blocks = arena.used_bytes() > 0;
  return true;
}

thread_local BeforeHostAllocation* before_allocation = nullptr;
thread_local Payer* payer = nullptr;
std::atomic<Loan (*)(c10::Device, size_t)> payer_of_all = nullptr;

// `Generator.get_state` allocates while it holds both the GIL and the generator's lock. Making room may give the GIL
// up, and a thread that took it and then waited for that generator would never give it back. Such a block still counts,
// and the next allocation makes room for both.
bool may_be_a_generators_state(size_t nbytes) {
  // A GPU's has a seed and an offset. The CPU's takes about 5 KiB.
  const bool has_its_size = nbytes == 2 * sizeof(int64_t) || (nbytes > 4 << 10 && nbytes <= 8 << 10);
  return has_its_size && Py_IsInitialized() && PyGILState_Check();
}

// A pass first drops what it can recompute, since that may save the pool from moving anything.
Loan before_allocating(size_t nbytes) {
  if (nbytes == 0 || wants_arena || may_be_a_generators_state(nbytes)) return {};
  make_room_on_this_thread(nbytes);
  return Payer::tell_this_threads(c10::kCPU, nbytes);
}

auto& loans = *new std::unordered_map<void*, Loan>;  // Under `locks::arena`.
std::atomic<bool> has_loans = false;

void* keep_loan(const Loan& loan) {
  std::lock_guard lock(locks::arena);
  loans[loan.get()] = loan;
  has_loans = true;
  return loan.get();
}

// The loan dies outside the lock.
Loan take_loan(void* block) {
  if (!has_loans) return {};
  std::lock_guard lock(locks::arena);
  auto found = loans.extract(block);
  has_loans = !loans.empty();
  return found ? std::move(found.mapped()) : nullptr;
}

void announce(void* block, size_t nbytes) {
  if (!block || !watches.any) return;
  std::lock_guard lock(locks::host_blocks);
  if (!watches.all.empty()) watches.blocks[block] = {nbytes, watches.next_serial++};
  for (const auto& watch : watches.all) watch.watcher->allocated(block, nbytes);
}

// Its blocks are their own context, as the inner allocator's are, because oneDNN allocates through `raw_allocate`.
class WatchedAllocator final : public c10::Allocator {
 public:
  static void install() {
    if (inner) return;
    TORCH_CHECK(c10::GetCPUAllocator()->raw_deleter(),
                "memory cannot be measured, because a custom CPU allocator with no raw deleter is installed.");
    inner = c10::GetCPUAllocator();
    c10::SetCPUAllocator(new WatchedAllocator, UINT8_MAX);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    if (const auto loan = before_allocating(nbytes)) return {loan.get(), keep_loan(loan), &release, c10::kCPU};
    void* block = allocate_in_arena(nbytes);
    if (!block) block = inner->allocate(nbytes).release_context();
    announce(block, nbytes);
    return {block, block, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t nbytes) const override { inner->copy_data(to, from, nbytes); }

 private:
  static void release(void* block) {
    if (take_loan(block)) return;
    report_freed(block);
    if (!free_in_arena(block)) inner->raw_deallocate(block);
  }

  static inline c10::Allocator* inner = nullptr;
};

}  // namespace

void report_allocated(void* block, size_t nbytes) {
  before_allocating(nbytes);
  announce(block, nbytes);
}

void report_freed(void* block) {
  if (!watches.any) return;
  std::lock_guard lock(locks::host_blocks);
  if (auto found = watches.blocks.find(block); found != watches.blocks.end()) {
    for (const auto& watch : watches.all)
      if (found->second.serial >= watch.first_serial) watch.watcher->freed(block, found->second.nbytes);
    watches.blocks.erase(found);
  }
}

void start_watching(BlockWatcher& watcher) {
  std::lock_guard lock(locks::host_blocks);
  WatchedAllocator::install();
  watches.all.push_back({&watcher, watches.next_serial});
  watches.any = true;
}

void stop_watching(BlockWatcher& watcher) {
  std::lock_guard lock(locks::host_blocks);
  std::erase_if(watches.all, [&](const Watch& watch) { return watch.watcher == &watcher; });
  watches.any = !watches.all.empty();
  if (!watches.any) watches.blocks.clear();
}

ArenaUse::ArenaUse(bool serves_all) : serves_all_(serves_all) {
  std::lock_guard lock(locks::host_blocks);
  WatchedAllocator::install();
  ++arena_users, users_for_all += serves_all;
}

ArenaUse::~ArenaUse() {
  std::lock_guard lock(locks::arena);
  --arena_users, users_for_all -= serves_all_;
  expected_levels.erase(this);
  limit_arena();
}

void ArenaUse::expect(size_t nbytes) {
  std::lock_guard lock(locks::arena);
  expected_levels[this] = arena.used_bytes() + mapped_bytes + nbytes;
  limit_arena();
}

void ArenaUse::count_mapped(int64_t change) {
  std::lock_guard lock(locks::arena);
  mapped_bytes += change;
  limit_arena();
}

bool ArenaUse::is_serving() { return users_for_all > 0 || (wants_arena && arena_users > 0); }
ArenaUse::ThisThread::ThisThread() { ++wants_arena; }
ArenaUse::ThisThread::~ThisThread() { --wants_arena; }

void make_room_on_this_thread(size_t nbytes, Giving giving) {
  if (before_allocation) before_allocation->make_room(nbytes, giving);
}

Payer::Payer() : outer_(std::exchange(payer, this)) {}
Payer::~Payer() { payer = outer_; }

Loan Payer::tell_this_threads(c10::Device device, size_t nbytes) {
  if (auto loan = payer ? payer->reserve(device, nbytes) : nullptr) return loan;
  const auto reserve = payer_of_all.load();
  return reserve ? reserve(device, nbytes) : nullptr;
}

void Payer::tell_of_all_threads(Loan (*reserve)(c10::Device, size_t)) { payer_of_all = reserve; }

BeforeHostAllocation::BeforeHostAllocation() : outer_(std::exchange(before_allocation, this)) {}
BeforeHostAllocation::~BeforeHostAllocation() { before_allocation = outer_; }

}  // namespace memkit::meter
