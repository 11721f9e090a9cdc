#include "torch/data/writer.h"

#include <fcntl.h>

#include <numeric>

#include "torch/geometry.h"

namespace memkit::data {
namespace {

// More idle memory than this means that the consumer has dropped what it had kept, so it goes back to the system.
constexpr int64_t kIdleBytes = 128 << 20;
constexpr int64_t kIdleBatches = 8;

BlockPool* worker_pool;

void free_in_worker(void* block) { worker_pool->free(block); }

// Tensors of a batch whose bytes overlap, and which must still do so on arrival.
struct Group {
  const c10::Storage* storage;
  Range range{};
  size_t members = 0;
};

}  // namespace

Writer::Writer(int descriptor, int worker)
    : descriptor_(descriptor),
      mailbox_(*reinterpret_cast<Mailbox*>(map_shared(descriptor, worker * kRegionBytes, kMailboxBytes))),
      next_offset_(worker * kRegionBytes + kMailboxBytes) {
  worker_pool = &pool_;
}

at::Tensor Writer::empty(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  const auto geometry = Geometry::contiguous(sizes, dtype);
  const size_t nbytes = geometry.footprint().end;
  char* block = allocate(nbytes);
  return geometry.over({c10::Storage::use_byte_size_t{}, nbytes, {block, block, &free_in_worker, c10::kCPU}});
}

Manifest Writer::send(const std::vector<at::Tensor>& tensors) {
  std::vector<Geometry> geometries;
  for (const auto& tensor : tensors) geometries.push_back(Geometry::of(tensor));
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    return std::pair(tensors[i].storage().unsafeGetStorageImpl(), geometries[i].footprint().begin);
  });

  std::vector<Group> groups;
  std::vector<int64_t> group_of(tensors.size(), -1);
  for (size_t i : order) {
    const auto& storage = tensors[i].storage();
    const Range range = geometries[i].footprint();
    if (range.empty()) continue;
    if (groups.empty() || groups.back().storage->unsafeGetStorageImpl() != storage.unsafeGetStorageImpl() ||
        groups.back().range.end <= range.begin)
      groups.push_back({&storage});
    Group& group = groups.back();
    group.range = group.range.hull(range);
    group.range.begin -= group.range.begin % geometries[i].itemsize();
    ++group.members;
    group_of[i] = groups.size() - 1;
  }

  Manifest blocks{static_cast<int64_t>(groups.size())};
  int64_t batch_bytes = 0;
  for (const auto& [storage, range, members] : groups) {
    largest_batch_ = std::max(largest_batch_, batch_bytes += range.size());
    char* block = block_for(*storage, range.begin, range.end, members);
    const auto& [base, slab] = *std::prev(slabs_.upper_bound(block));
    const int64_t offset = slab.offset + (block - base);
    lent_[offset] = block;
    blocks.insert(blocks.end(), {slab.offset, int64_t(slab.size), offset, int64_t(range.size())});
  }
  Manifest manifest = std::exchange(given_up_, {});
  manifest.insert(manifest.begin(), manifest.size());
  manifest.insert(manifest.end(), blocks.begin(), blocks.end());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [sizes, strides, offset, dtype] = geometries[i];
    const int64_t skipped = group_of[i] < 0 ? offset : groups[group_of[i]].range.begin / geometries[i].itemsize();
    manifest.insert(manifest.end(), {group_of[i], int64_t(dtype), offset - skipped, int64_t(sizes.size())});
    manifest.insert(manifest.end(), sizes.begin(), sizes.end());
    manifest.insert(manifest.end(), strides.begin(), strides.end());
  }
  return manifest;
}

char* Writer::block_for(const c10::Storage& storage, size_t begin, size_t end, size_t references) {
  auto* bytes = static_cast<char*>(const_cast<void*>(storage.data()));
  // With any other reference, the worker could write to it after the consumer has it.
  if (storage.data_ptr().get_deleter() == &free_in_worker && begin == 0 && storage.use_count() == references) {
    pool_.hold(bytes);
    return bytes;
  }
  return static_cast<char*>(std::memcpy(allocate(end - begin), bytes + begin, end - begin));
}

char* Writer::allocate(size_t size) {
  take_returns();
  void* block = pool_.allocate(size);
  TORCH_CHECK_WITH(OutOfMemoryError, block, "cannot map ", size, " bytes of shared memory for a batch.");
  return static_cast<char*>(block);
}

void Writer::take_returns() {
  bool any = false;
  for (; auto offset = mailbox_.take(); any = true) pool_.free(lent_.extract(*offset).mapped());
  if (!any) return;
  const auto stats = pool_.stats();
  const int64_t idle = stats.slab_bytes.current - stats.block_bytes.current;
  if (idle > kIdleBytes + kIdleBatches * largest_batch_) pool_.empty_cache();
}

void* Writer::acquire(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, next_offset_);
  if (memory == MAP_FAILED) return nullptr;
  slabs_[static_cast<char*>(memory)] = {next_offset_, size};
  next_offset_ += (size + kMailboxBytes - 1) / kMailboxBytes * kMailboxBytes;  // A multiple of any page size.
  return memory;
}

void Writer::release(void* memory, size_t size) noexcept {
  const int64_t offset = slabs_.extract(static_cast<char*>(memory)).mapped().offset;
  munmap(memory, size);
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  given_up_.push_back(offset);
}

}  // namespace memkit::data
