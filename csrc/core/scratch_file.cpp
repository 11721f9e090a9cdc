#include "core/scratch_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

namespace memkit {
namespace {

// A large extent starts on a huge page's border, so that the kernel can map it with few entries. Holes take no room.
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLargestWrite = 8 << 20;  // Dirty pages are counted between two writes.

size_t in_whole_pages(size_t size) { return round_up(std::max<size_t>(size, 1), getpagesize()); }

}  // namespace

ScratchFile::ScratchFile(std::string folder) : folder_(std::move(folder)) {
  std::string path = folder_ + "/torch-memkit-XXXXXX";
  descriptor_ = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor_ < 0) fail("create", errno);
  unlink(path.c_str());
  free_.add({0, INT64_MAX});
  std::lock_guard lock(forks::lock);
  forks::add_users(1);
}

ScratchFile::~ScratchFile() {
  close(descriptor_);
  if (is_inherited()) return;
  std::lock_guard lock(forks::lock);
  forks::add_visible(-extents_);
  forks::add_users(-1);
}

void ScratchFile::fail(const char* verb, int error) const {
  throw std::system_error(error, std::generic_category(),
                          std::string("cannot ") + verb + " a temporary file in " + folder_);
}

uintptr_t ScratchFile::place(size_t size) const {
  const size_t page = getpagesize(), border = size >= kHugePage ? kHugePage : page;
  for (const Spans* spans : {&spare_, &free_})
    for (size_t wanted : {size, size + border - page})
      if (const auto fit = spans->best_fit(wanted); fit && round_up(fit->begin, border) + size <= fit->end)
        return round_up(fit->begin, border);
  fail("write", EFBIG);
}

std::shared_ptr<ScratchExtent> ScratchFile::allocate(size_t size) {
  if (const int error = error_of_write_.exchange(0)) fail("write", error);
  std::lock_guard lock(mutex_);
  free_what_no_child_sees();
  const size_t length = in_whole_pages(size), offset = place(length), spare_before = spare_.total;
  spare_.remove({offset, offset + length});
  int error = spare_before - spare_.total == length ? 0 : posix_fallocate(descriptor_, offset, length);
  if (error) {
    keep_spare_blocks(0);
    error = posix_fallocate(descriptor_, offset, length);
  }
  length_ = std::max(length_, offset + length);
  if (error) {
    spare_.add({offset, offset + length});  // It may have got some of its blocks.
    keep_spare_blocks(0);
    fail("write", error);
  }
  free_.remove({offset, offset + length});
  used_ += length;
  ++extents_;
  keep_spare_blocks(most_spare());
  std::lock_guard no_fork(forks::lock);
  forks::add_visible(1);
  return std::make_shared<ScratchExtent>(shared_from_this(), offset, size, forks::count());
}

void ScratchFile::drop(Span span, uint64_t forks_before) {
  std::lock_guard lock(mutex_);
  dropped_[{forks_before, forks::count()}].push_back(span);
  used_ -= span.end - span.begin;
  kept_for_children_ += span.end - span.begin;
  free_what_no_child_sees();
  keep_spare_blocks(most_spare());
}

size_t ScratchFile::most_spare() const {
  return kSpareBytes + std::max(used_ / 2, kept_for_children_) - kept_for_children_;
}

void ScratchFile::free_what_no_child_sees() {
  if (dropped_.empty()) return;
  std::lock_guard lock(forks::lock);
  forks::forget_ended();
  std::erase_if(dropped_, [&](const auto& group) {
    const auto& [seen_by, spans] = group;
    if (forks::any_alive(seen_by.first, seen_by.second)) return false;
    for (Span span : spans) {
      free_.add(span);
      spare_.add(span);
      kept_for_children_ -= span.end - span.begin;
    }
    extents_ -= spans.size();
    forks::add_visible(-int64_t(spans.size()));
    return true;
  });
}

// The last spans go first, so that the file also gets shorter on a file system that cannot make holes.
void ScratchFile::keep_spare_blocks(size_t most) {
  while (spare_.total > most) {
    const auto [begin, end] = *spare_.ends.rbegin();
    const size_t length = std::min(end - begin, in_whole_pages(spare_.total - most));
    fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, end - length, length);
    spare_.remove({end - length, end});
  }
  const size_t needed = std::max(free_.ends.rbegin()->first, spare_.total ? spare_.ends.rbegin()->second : 0);
  if (needed < length_ && ftruncate(descriptor_, needed) == 0) length_ = needed;
}

bool ScratchFile::is_in_memory() const {
  struct statfs system;
  return fstatfs(descriptor_, &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

ScratchExtent::~ScratchExtent() {
  // In a forked child, the lock's holder may be gone.
  if (!file_->is_inherited()) file_->drop({uintptr_t(offset_), offset_ + in_whole_pages(size_)}, forks_before_);
}

int ScratchExtent::try_to_write(const void* from, size_t size, size_t start) const {
  for (size_t done = 0; done < size;) {
    const size_t place = offset_ + start + done;
    const ssize_t count =
        pwrite(file_->descriptor_, static_cast<const char*>(from) + done, std::min(size - done, kLargestWrite), place);
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0 && !file_->is_inherited()) file_->dirty_pages_.add(file_->descriptor_, {place, place + count});
    done += std::max<ssize_t>(count, 0);
  }
  return 0;
}

void ScratchExtent::write(const void* from, size_t size, size_t start) {
  const int error = try_to_write(from, size, start);
  if (!error) return;
  std::lock_guard lock(mutex_);
  kept_[start].assign(static_cast<const char*>(from), static_cast<const char*>(from) + size);
  keeps_bytes_ = true;
  file_->error_of_write_ = error;
}

void ScratchExtent::read(void* into, size_t size, size_t start) const {
  std::unique_lock lock(mutex_, std::defer_lock);
  if (keeps_bytes_) lock.lock();
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        pread(file_->descriptor_, static_cast<char*>(into) + done, size - done, offset_ + start + done);
    if (count == 0 || (count < 0 && errno != EINTR)) file_->fail("read", count ? errno : EIO);
    done += std::max<ssize_t>(count, 0);
  }
  if (!lock) return;
  for (const auto& [first, bytes] : kept_)
    if (const size_t begin = std::max(first, start), end = std::min(first + bytes.size(), start + size); begin < end)
      std::memcpy(static_cast<char*>(into) + (begin - start), bytes.data() + (begin - first), end - begin);
}

void* ScratchExtent::map(bool shared) {
  if (keeps_bytes_) {
    std::lock_guard lock(mutex_);
    for (const auto& [start, bytes] : kept_)
      if (const int error = try_to_write(bytes.data(), bytes.size(), start)) file_->fail("write", error);
    kept_.clear();
    keeps_bytes_ = false;
  }
  void* pages =
      mmap(nullptr, size_, PROT_READ | PROT_WRITE, shared ? MAP_SHARED : MAP_PRIVATE, file_->descriptor_, offset_);
  if (pages == MAP_FAILED) file_->fail("map", errno);
  return pages;
}

void ScratchExtent::map_privately_over(void* pages) const noexcept {
  const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
  if (mmap(pages, size_, PROT_READ | PROT_WRITE, flags, file_->descriptor_, offset_) == MAP_FAILED) std::terminate();
}

}  // namespace memkit
