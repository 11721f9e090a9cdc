#include "torch/data/reader.h"

#include <c10/core/CPUAllocator.h>
#include <unistd.h>

#include <deque>

#include "core/forks.h"
#include "torch/geometry.h"
#include "torch/locks.h"
#include "torch/pinned/host_allocator.h"
#include "torch/pinned/in_place.h"

namespace memkit::data {
namespace {

// Smaller blocks are copied out. That costs little, and a label that is kept then holds no slab.
constexpr int64_t kSmallestLentBlock = 64 << 10;

c10::Storage map_storage(int descriptor, int64_t offset, size_t size) {
  auto unmap = [size](void* memory) { munmap(memory, size); };
  return {c10::Storage::use_byte_size_t{}, size,
          c10::InefficientStdFunctionContext::makeDataPtr(map_shared(descriptor, offset, size), unmap, c10::kCPU)};
}

}  // namespace

// Gets blocks back to their workers. Outlives the reader if a batch does.
class Returns {
 public:
  Returns(int descriptor, int workers) : unposted_(workers) {
    for (int worker = 0; worker < workers; ++worker)
      mailboxes_.push_back(map_storage(descriptor, worker * kRegionBytes, kMailboxBytes));
    std::lock_guard lock(forks::lock);
    forks::add_users(1);
  }

  // Returns the ticket to give the block back with.
  uint64_t lend() {
    std::lock_guard lock(forks::lock);
    ++lent_;
    forks::add_visible(1);
    return forks::count();
  }

  void give_back(int64_t offset, uint64_t ticket) {
    if (forks::process() != owner_) return;
    std::lock_guard lock(forks::lock);
    if (mailboxes_.empty()) return;
    --lent_;
    forks::add_visible(-1);
    if (forks::any_alive(ticket, forks::count())) {
      seen_by_children_[{ticket, forks::count()}].push_back(offset);
    } else {
      post(offset);
    }
  }

  void catch_up() {
    std::lock_guard lock(forks::lock);
    forks::forget_ended();
    std::erase_if(seen_by_children_, [&](const auto& entry) {
      if (forks::any_alive(entry.first.first, entry.first.second)) return false;
      for (int64_t offset : entry.second) post(offset);
      return true;
    });
    for (size_t worker = 0; worker < mailboxes_.size(); ++worker) flush(worker);
  }

  void close() {
    if (forks::process() != owner_) return;
    std::lock_guard lock(forks::lock);
    mailboxes_.clear();
    forks::add_visible(-lent_);
    forks::add_users(-1);
  }

 private:
  void post(int64_t offset) {
    unposted_[offset / kRegionBytes].push_back(offset);
    flush(offset / kRegionBytes);
  }

  void flush(size_t worker) {
    auto& mailbox = *static_cast<Mailbox*>(mailboxes_[worker].mutable_data());
    for (auto& queue = unposted_[worker]; !queue.empty() && mailbox.post(queue.front());) queue.pop_front();
  }

  const uint64_t owner_ = forks::process();
  std::vector<c10::Storage> mailboxes_;
  std::vector<std::deque<int64_t>> unposted_;
  std::map<std::pair<uint64_t, uint64_t>, std::vector<int64_t>> seen_by_children_;
  int64_t lent_ = 0;
};

Reader::Reader(int workers, bool pinned) : descriptor_(memfd_create("torch-memkit", MFD_CLOEXEC)), pinned_(pinned) {
  try {
    TORCH_CHECK(descriptor_ >= 0 && ftruncate(descriptor_, workers * kRegionBytes) == 0,
                "cannot create shared memory for batches: ", c10::utils::str_error(errno));
    returns_ = std::make_shared<Returns>(descriptor_, workers);
  } catch (...) {
    ::close(descriptor_);
    throw;
  }
}

Reader::~Reader() {
  returns_->close();
  ::close(descriptor_);
}

std::vector<at::Tensor> Reader::receive(const Manifest& manifest) {
  returns_->catch_up();
  const int64_t* next = manifest.data();
  for (int64_t count = *next++; count > 0; --count) slabs_.erase(*next++);
  std::vector<c10::Storage> blocks(*next++);
  // One failure must not skip the other blocks, or their worker would never have them back.
  std::exception_ptr failure;
  for (auto& block : blocks) {
    try {
      block = receive_block(std::exchange(next, next + 4));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);

  std::vector<at::Tensor> tensors;
  while (next != manifest.data() + manifest.size()) {
    const int64_t block = next[0], dimensions = next[3];
    const int64_t *sizes = next + 4, *strides = sizes + dimensions;
    const Geometry geometry{{sizes, strides}, {strides, strides + dimensions}, next[2], c10::ScalarType(next[1])};
    tensors.push_back(geometry.over(
        block < 0 ? c10::Storage(c10::Storage::use_byte_size_t{}, 0, c10::GetCPUAllocator(), true) : blocks[block]));
    next = strides + dimensions;
  }
  return tensors;
}

c10::Storage Reader::receive_block(const int64_t* fields) {
  const int64_t slab_offset = fields[0], slab_size = fields[1], offset = fields[2], size = fields[3];
  Slab& slab = slabs_[slab_offset];
  if (!slab.mapping) slab.mapping = map_storage(descriptor_, slab_offset, slab_size);
  char* block = static_cast<char*>(slab.mapping.mutable_data()) + (offset - slab_offset);
  std::shared_ptr<void> owner(block, [returns = returns_, ticket = returns_->lend(), offset,
                                      mapping = slab.mapping](void*) { returns->give_back(offset, ticket); });
  if (size < kSmallestLentBlock) {
    auto* allocator = pinned_ ? pinned::role_allocator() : c10::GetCPUAllocator();
    return {c10::Storage::use_byte_size_t{}, size_t(size), allocator->clone(block, size), allocator, true};
  }
  // If the driver refuses, the batch is pinned by a copy afterwards.
  if (pinned_ && !slab.lock_tried && pinned::outside_capture()) {
    pinned::lock_in_place(slab.mapping, /*shared=*/false);
    slab.lock_tried = true;
  }
  return {c10::Storage::use_byte_size_t{}, size_t(size), pinned::lend_through_pool(block, size, std::move(owner))};
}

}  // namespace memkit::data
