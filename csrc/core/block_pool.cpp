#include "core/block_pool.h"

#include "core/spans.h"

#include <algorithm>
#include <chrono>
#include <string>

#include "core/sizes.h"

namespace memkit {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kSmallSlab = 2 << 20;
constexpr size_t kSlab = 64 << 20;
constexpr size_t kRememberedSizes = 256;

template <class Work>
int64_t microseconds_unlocked(std::unique_lock<std::mutex>& lock, Work work) {
  lock.unlock();
  auto start = std::chrono::steady_clock::now();
  work();
  auto duration = std::chrono::steady_clock::now() - start;
  lock.lock();
  return std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
}

}  // namespace

void Counter::add(int64_t amount) {
  current += amount;
  peak = std::max(peak, current);
  (amount > 0 ? allocated : freed) += std::abs(amount);
}

void Timing::add(int64_t duration) {
  min = count++ ? std::min(min, duration) : duration;
  max = std::max(max, duration);
  total += duration;
}

LimitReached::LimitReached(size_t request, size_t limit, const PoolStats& stats)
    : std::runtime_error(
          "cannot pin " + readable_size(request) + ": " + readable_size(stats.block_bytes.current) + " of the " +
          readable_size(limit) + " limit is in use, " + readable_size(stats.waiting_bytes) +
          " of it by unfinished copies, and " + readable_size(stats.slab_bytes.current - stats.block_bytes.current) +
          " more lie in gaps that are too small. Drop pinned tensors or raise memkit.pinned.set_limit().") {}

BlockPool::~BlockPool() {
  for (auto [slab, size] : slabs_) memory_.release(slab, size);
}

void* BlockPool::allocate(size_t size) {
  if (size > kNoLimit / 2) return nullptr;
  size = round_up(std::max<size_t>(size, 1), kAlignment);
  Lock lock(mutex_);
  collect_passed();
  auto found = best_fit(size);
  if (found == blocks_.end()) found = grow(lock, size, slab_size_for(size));
  if (found == blocks_.end()) return nullptr;

  auto& [address, block] = *found;
  auto entry = free_.extract({block.size, address});
  if (block.size > size) {
    entry.value() = {block.size - size, address + size};
    blocks_.emplace_hint(std::next(found), address + size, Block{block.slab, block.size - size});
    free_.insert(std::move(entry));
  }
  block.size = size;
  block.is_free = false;
  block.holds = 1;
  stats_.blocks.add(1);
  stats_.block_bytes.add(size);
  return address;
}

void BlockPool::free(const void* address) noexcept {
  Lock lock(mutex_);
  auto found = find_held(address);
  if (found == blocks_.end() || --found->second.holds > 0) return;
  Block& block = found->second;
  if (block.streams.empty()) return make_free(found);

  // The CPU writes this block next, so its copies must have finished: a stream wait is not enough.
  const auto streams = std::move(block.streams);
  block.fences_ahead = streams.size();
  if (!block.owner) stats_.waiting_bytes += block.size;
  for (StreamId stream : streams) {
    lock.unlock();
    auto fence = fences_.place(stream);
    lock.lock();
    // With no fence, the block is never known to be safe, and so never reused.
    if (fence) waits_[stream].push_back({std::move(fence), found});
  }
}

void BlockPool::adopt(void* address, size_t size, std::shared_ptr<void> owner) {
  Lock lock(mutex_);
  blocks_[static_cast<char*>(address)] = {
      .slab = nullptr, .size = size, .is_free = false, .holds = 1, .owner = std::move(owner)};
}

bool BlockPool::hold(const void* address) {
  Lock lock(mutex_);
  auto found = find_held(address);
  if (found != blocks_.end()) ++found->second.holds;
  return found != blocks_.end();
}

bool BlockPool::record_use(const void* address, StreamId stream) {
  Lock lock(mutex_);
  auto found = find_held(address);
  if (found == blocks_.end()) return false;
  auto& streams = found->second.streams;
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
  return true;
}

bool BlockPool::reserve(size_t size) {
  if (size > kNoLimit / 2) return false;
  Lock lock(mutex_);
  collect_passed();
  return size == 0 || best_fit(size) != blocks_.end() || grow(lock, size, round_up(size, kPage)) != blocks_.end();
}

void BlockPool::collect() {
  Lock lock(mutex_);
  collect_passed();
}

void BlockPool::empty_cache() {
  Lock lock(mutex_);
  release_free_slabs(lock, 0);
}

void BlockPool::set_limit(size_t limit) {
  Lock lock(mutex_);
  limit_ = limit;
  release_free_slabs(lock, limit);
}

PoolStats BlockPool::stats() {
  Lock lock(mutex_);
  collect_passed();
  return stats_;
}

void BlockPool::check_invariants() {
  Lock lock(mutex_);
  auto require = [](bool holds, const char* what) {
    if (!holds) throw std::logic_error(what);
  };
  size_t free_blocks = 0;
  int64_t used_bytes = 0;
  size_t in_slabs = 0;
  for (auto [slab, size] : slabs_) {
    auto block = blocks_.find(slab);
    bool after_free = false;
    for (char* next = slab; next != slab + size; next += (block++)->second.size) {
      require(block != blocks_.end() && block->first == next && block->second.slab == slab, "blocks tile their slab");
      const bool is_free = block->second.is_free;
      require(is_free == free_.contains({block->second.size, next}), "free blocks are listed");
      require(!(is_free && after_free), "free neighbours are merged");
      after_free = is_free;
      ++in_slabs;
      free_blocks += is_free;
      used_bytes += is_free ? 0 : block->second.size;
    }
  }
  const size_t adopted = std::ranges::count_if(blocks_, [](const auto& entry) { return !entry.second.slab; });
  require(in_slabs + adopted == blocks_.size() && free_blocks == free_.size(), "nothing lies outside the slabs");
  require(used_bytes == stats_.block_bytes.current, "the statistics match");
}

BlockPool::Blocks::iterator BlockPool::find_held(const void* address) {
  auto* byte = const_cast<char*>(static_cast<const char*>(address));
  auto after = blocks_.upper_bound(byte);
  if (after == blocks_.begin()) return blocks_.end();
  auto found = std::prev(after);
  return byte < found->first + found->second.size && found->second.holds > 0 ? found : blocks_.end();
}

BlockPool::Blocks::iterator BlockPool::best_fit(size_t size) {
  auto fit = free_.lower_bound({size, nullptr});
  return fit == free_.end() ? blocks_.end() : blocks_.find(fit->second);
}

// Equal slabs suit sizes that vary. A size that keeps coming, as a model's layers do, gets slabs that it fills exactly.
size_t BlockPool::slab_size_for(size_t size) {
  if (size <= kSmallSlab / 2) return kSmallSlab;
  if (size >= kSlab) return round_up(size, kPage);
  if (missed_sizes_.size() == kRememberedSizes) missed_sizes_.clear();
  return missed_sizes_.insert(size).second ? kSlab : round_up(kSlab / size * size, kPage);
}

BlockPool::Blocks::iterator BlockPool::grow(Lock& lock, size_t size, size_t preferred) {
  const size_t least = round_up(size, kPage);
  auto room = [&] { return limit_ - std::min(limit_, promised_); };
  if (least > room() && least <= limit_) {
    release_free_slabs(lock, limit_ - least);
    if (auto freed_meanwhile = best_fit(size); freed_meanwhile != blocks_.end()) return freed_meanwhile;
  }
  if (least > room()) throw LimitReached(size, limit_, stats_);

  auto try_source = [&](size_t slab_size) {
    char* slab;
    promised_ += slab_size;
    auto duration = microseconds_unlocked(lock, [&] { slab = static_cast<char*>(memory_.acquire(slab_size)); });
    if (!slab) return promised_ -= slab_size, blocks_.end();
    stats_.acquire_time.add(duration);
    stats_.slabs.add(1);
    stats_.slab_bytes.add(slab_size);
    slabs_[slab] = slab_size;
    free_.emplace(slab_size, slab);
    return blocks_.emplace(slab, Block{slab, slab_size}).first;
  };
  auto found = try_source(std::min(preferred, room() / kPage * kPage));
  if (found != blocks_.end()) return found;
  release_free_slabs(lock, 0);
  return least <= room() ? try_source(least) : blocks_.end();
}

void BlockPool::release_free_slabs(Lock& lock, size_t target) {
  collect_passed();
  std::vector<std::pair<char*, size_t>> idle;
  size_t remaining = promised_;
  for (auto slab = slabs_.begin(); slab != slabs_.end() && remaining > target;) {
    if (free_.erase({slab->second, slab->first}) == 0) {
      ++slab;
      continue;
    }
    blocks_.erase(slab->first);
    remaining -= slab->second;
    idle.push_back(*slab);
    slab = slabs_.erase(slab);
  }
  for (const auto& slab : idle) {
    stats_.release_time.add(microseconds_unlocked(lock, [&] { memory_.release(slab.first, slab.second); }));
    stats_.slabs.add(-1);
    stats_.slab_bytes.add(-slab.second);
    promised_ -= slab.second;
  }
}

void BlockPool::collect_passed() {
  for (auto stream = waits_.begin(); stream != waits_.end();) {
    auto& queue = stream->second;
    for (; !queue.empty() && queue.front().fence->passed(); queue.pop_front()) {
      auto block = queue.front().block;
      if (--block->second.fences_ahead > 0) continue;
      if (!block->second.owner) stats_.waiting_bytes -= block->second.size;
      make_free(block);
    }
    stream = queue.empty() ? waits_.erase(stream) : std::next(stream);
  }
}

// Blocks never merge across slabs, even adjacent ones: a copy may not span two registered ranges.
void BlockPool::make_free(Blocks::iterator block) {
  if (block->second.owner) return void(blocks_.erase(block));
  stats_.blocks.add(-1);
  stats_.block_bytes.add(-block->second.size);
  block->second.is_free = true;
  auto claim = [&](Blocks::iterator other) {
    return other->second.slab == block->second.slab && other->second.is_free &&
           free_.erase({other->second.size, other->first});
  };
  auto absorb_next = [&] {
    block->second.size += std::next(block)->second.size;
    blocks_.erase(std::next(block));
  };
  if (std::next(block) != blocks_.end() && claim(std::next(block))) absorb_next();
  if (block != blocks_.begin() && claim(std::prev(block))) {
    --block;
    absorb_next();
  }
  free_.emplace(block->second.size, block->first);
}

}  // namespace memkit
