#include "torch/tiers/engine.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "core/borrowed_pages.h"
#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/evaluate.h"
#include "torch/lazy/tensor.h"
#include "torch/meter/meter.h"
#include "torch/modes.h"
#include "torch/pinned/host_allocator.h"

namespace memkit::tiers {
namespace {

// Staging takes this part of the pinned share in each direction, and bytes pass through it in chunks.
constexpr size_t kShareOverStaging = 16, kLeastStaging = 1 << 20, kMostStaging = 1 << 30;
constexpr size_t kChunksInStaging = 8, kLargestChunk = 32 << 20;
// Below it, a copy is about as quick as changing the page tables.
constexpr size_t kSmallestMapping = 1 << 20;
constexpr size_t kSmallestGivenWayTo = 8 << 20;
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, from Linux 5.14. Without it, pages come as they are touched.

std::array<std::atomic<Engine*>, 128> engines;  // By device index.

// With the strides that a copy on the device has, so that a slice does not pin its gaps.
at::Tensor pinned_like(const at::Tensor& tensor, c10::DeviceType accelerator) {
  auto* pool = accelerator == c10::kCUDA ? pinned::role_allocator() : nullptr;
  auto restore = c10::make_scope_exit(
      [outer = std::exchange(current_modes.host_allocator, pool)] { current_modes.host_allocator = outer; });
  return at::empty_like(tensor, at::TensorOptions(c10::kCPU).pinned_memory(true));
}

// Fills `into` with the packed runs, from their byte `first` on.
void read_into(const lazy::ValuePtr& value, const Runs& runs, size_t first, const c10::Storage& into) {
  runs.for_each({first, first + into.nbytes()}, [&](size_t offset, size_t at, size_t size) {
    void* target = static_cast<char*>(into.mutable_data()) + at;
    // A value never changes its extent or file, and the lock would make other threads wait for the disk.
    if (value->extent) return value->extent->read(target, size, value->misalignment + offset);
    if (value->file) return value->file->read(target, size, value->file_offset + offset);
    lazy::RecipeLock lock;
    if (!value->step && value->bytes)
      return void(std::memcpy(target, static_cast<const char*>(value->bytes.data()) + offset, size));
    meter::Meter::leave_out(c10::kCPU, [&] {
      const Range part{offset, offset + size};
      lazy::evaluate(value, part, {into, int64_t(at - offset)}, part, /*may_cache=*/false);
    });
  });
}

std::string& default_folder = *new std::string;
size_t pinned_share = SIZE_MAX;

// A file lives as long as its extents.
std::shared_ptr<ScratchFile> scratch(const std::string& folder) {
  static auto& files = *new std::map<std::string, std::weak_ptr<ScratchFile>>;
  const auto& place = folder.empty() ? default_folder : folder;
  auto file = files[place].lock();
  if (!file || file->is_inherited()) files[place] = file = std::make_shared<ScratchFile>(place);
  return file;
}

size_t most_staged() { return std::clamp(pinned_share / kShareOverStaging, kLeastStaging, kMostStaging); }
size_t chunk_bytes() { return std::min(most_staged() / kChunksInStaging, kLargestChunk); }

// Earlier writes of the home are waited for, so that the latest one stands for all.
void write_in_background(Stored& home, const Runs& runs, size_t first, const c10::Storage& bytes, Transfers after,
                         bool is_host_only) {
  auto write = [=, earlier = home.written, extent = home.value->extent,
                pinned = home.value->extent ? c10::Storage() : home.value->bytes, start = home.value->misalignment] {
    earlier.wait();
    for (const auto& transfer : after) transfer.order_before_unless_failed(current_stream(c10::kCPU));
    runs.for_each({first, first + bytes.nbytes()}, [&](size_t offset, size_t at, size_t size) {
      const void* source = static_cast<const char*>(bytes.data()) + at;
      if (extent) return extent->write(source, size, start + offset);
      std::memcpy(static_cast<char*>(pinned.mutable_data()) + offset, source, size);
    });
    return Transfer();
  };
  home.written = Transfer::in_background(Transfer::kWriting, write, is_host_only);
}

c10::Storage mapping_of(const lazy::Value& value) {
  const size_t size = value.misalignment + value.nbytes;
  auto* pages = static_cast<char*>(value.extent->map());
  auto unmap = [pages, size, extent = value.extent](void*) { munmap(pages, size); };
  return {c10::Storage::use_byte_size_t{}, value.nbytes,
          c10::InefficientStdFunctionContext::makeDataPtr(pages + value.misalignment, unmap, c10::kCPU)};
}

// A page that cannot be read would otherwise end the process with SIGBUS, inside the kernel that touches it.
void read_in(void* pages, size_t size) {
  while (madvise(pages, size, kPopulateRead) != 0 && errno != EINVAL)
    if (errno != EINTR)
      throw std::system_error(errno == EFAULT ? EIO : errno, std::generic_category(), "cannot read a temporary file");
}

void wait_for(const Transfers& transfers) {
  for (const auto& transfer : transfers) transfer.order_before_unless_failed(current_stream(c10::kCPU));
}

}  // namespace

Engine& Engine::of(c10::Device device) {
  static auto* on_cpu = new Engine(current_stream(c10::kCPU), current_stream(c10::kCPU));
  auto* engine = device.is_cpu() ? on_cpu : engines.at(device.index()).load();
  TORCH_INTERNAL_ASSERT(engine, "no copy streams were given for ", device);
  return *engine;
}

Engine& Engine::pretending() {
  static auto* engine = new Engine(current_stream(c10::kCPU), current_stream(c10::kCPU), /*pretends=*/true);
  return *engine;
}

void Engine::start(c10::Stream upload, c10::Stream download) {
  auto& engine = engines.at(upload.device_index());
  if (!engine) engine = new Engine(upload, download);
}

at::Tensor Engine::as_one_pinned_block(const at::Tensor& tensor) const {
  const bool pinned = tensor.is_pinned();
  if (pinned && tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg()) return tensor;
  // The host reads it now, so a download into it must have ended.
  if (pinned) wait_for({Transfer::end_of(current_stream(upload_.device())), Transfer::end_of(download_)});
  return pinned_like(tensor, upload_.device_type()).copy_(tensor);
}

at::Tensor Engine::upload(const at::Tensor& tensor) const {
  const auto source = as_one_pinned_block(tensor);
  c10::StreamGuard guard(upload_);
  return source.to(upload_.device(), source.scalar_type(), /*non_blocking=*/true);
}

void Engine::upload_into(const at::Tensor& target, const at::Tensor& tensor) const {
  const auto source = as_one_pinned_block(tensor);
  c10::StreamGuard guard(upload_);
  target.copy_(source, /*non_blocking=*/true);
}

at::Tensor Engine::download(const at::Tensor& tensor) const {
  auto target = pinned_like(tensor, download_.device_type());
  c10::StreamGuard guard(download_);
  return target.copy_(tensor, /*non_blocking=*/true);
}

Transfer Engine::copy(const c10::Storage& from, size_t from_offset, const c10::Storage& to, size_t to_offset,
                      size_t nbytes, const Transfers& after) const {
  const auto stream = to.device().is_cpu() ? download_ : upload_;
  ops::BareKernels bare;
  for (const auto& earlier : after) earlier.order_before_unless_failed(stream);
  c10::StreamGuard guard(stream);
  auto part = [&](size_t offset) { return Geometry::contiguous({0}, c10::kByte).elements(offset, offset + nbytes); };
  part(to_offset).over(to).copy_(part(from_offset).over(from), /*non_blocking=*/true);
  return Transfer::end_of(stream);
}

// On the reading thread. A recipe is evaluated whole, since its parts may each need all of its steps.
Transfer Engine::stage_and_upload(const lazy::ValuePtr& value, const Runs& runs, const c10::Storage& into,
                                  const Transfers& after) {
  const size_t nbytes = into.nbytes(), chunk = value->step ? nbytes : chunk_bytes();
  Transfer upload;
  try {
    for (size_t done = 0; done < nbytes; done += chunk) {
      const auto staged = for_reads_.take(std::min(chunk, nbytes - done), most_staged());
      read_into(value, runs, done, staged);
      upload = copy(staged, 0, into, done, staged.nbytes(), done == 0 ? after : Transfers());
      for_reads_.note_use(upload, staged.nbytes());
    }
  } catch (...) {
    upload.wait();  // A copy that has failed must use no memory any more.
    throw;
  }
  return upload;
}

// The calling thread waits only when the disk is behind by all of the staging.
Transfer Engine::download_and_write(Stored& home, const Runs& runs, const c10::Storage& bytes, const Transfers& after) {
  Transfer download;
  for (size_t done = 0, chunk = chunk_bytes(); done < bytes.nbytes(); done += chunk) {
    const auto staged = for_writes_.take(std::min(chunk, bytes.nbytes() - done), most_staged());
    download = copy(bytes, done, staged, 0, staged.nbytes(), done == 0 ? after : Transfers());
    write_in_background(home, runs, done, staged, {download}, /*is_host_only=*/false);
    for_writes_.note_use(home.written, staged.nbytes());
  }
  return download;
}

Transfer Engine::fetch(const Stored& from, const c10::Storage& into, Transfers after, bool urgent, const Runs& runs) {
  if (pretends_) return {};
  const auto& value = from.value;
  if (is_cpu()) {
    auto read = [=] { return wait_for(after), from.written.wait(), read_into(value, runs, 0, into), Transfer(); };
    return urgent ? read() : Transfer::in_background(Transfer::kReading, read, /*is_host_only=*/true);
  }
  // With no step, `bytes` is the value itself and not a cache entry, so it needs no lock. Several runs are gathered
  // on the host, since a copy for each would take longer to launch than to run.
  if (!value->step && value->bytes && runs.is_one()) {
    from.written.order_before(upload_);
    return copy(value->bytes, runs.offset, into, 0, into.nbytes(), after);
  }
  return Transfer::in_background(
      Transfer::kReading,
      [=, this] {
        from.written.wait();
        return stage_and_upload(value, runs, into, after);
      },
      /*is_host_only=*/false);
}

// Where the driver refuses to lock the pool's memory, torch's own allocator serves in its place.
bool Engine::fits_in_pinned_share(size_t nbytes) {
  const size_t torchs = at::getHostAllocator(c10::kCUDA)->get_stats().active_bytes.current;
  return pinned::managed_pool().stats().block_bytes.current + torchs + nbytes <= pinned_share;
}

c10::Storage Engine::pinned_within_share(size_t nbytes) {
  return fits_in_pinned_share(nbytes) ? pinned_or_null(nbytes) : c10::Storage();
}

Stored Engine::new_home(size_t nbytes, size_t misalignment, const std::string& folder) {
  auto value = std::make_shared<lazy::Value>(nbytes, c10::kCPU);
  if (pretends_) return {value};
  if (!is_cpu()) value->bytes = pinned_within_share(nbytes);
  value->misalignment = is_cpu() ? misalignment : 0;
  if (!value->bytes) value->extent = scratch(folder)->allocate(value->misalignment + nbytes);
  return {value};
}

Transfer Engine::store_part(Stored& home, const Runs& runs, const c10::Storage& bytes, Transfers after) {
  if (pretends_) return {};
  const auto& pinned = home.value->bytes;
  const bool is_direct = pinned && runs.is_one();
  if (is_direct) home.written.wait_for_host();  // For an earlier part that was scattered.
  if (!bytes.device().is_cpu())
    return is_direct ? home.written = copy(bytes, 0, pinned, runs.offset, bytes.nbytes(), after)
                     : download_and_write(home, runs, bytes, after);
  if (is_direct) {
    std::memcpy(static_cast<char*>(pinned.mutable_data()) + runs.offset, bytes.data(), bytes.nbytes());
  } else {
    write_in_background(home, runs, 0, bytes, std::move(after), /*is_host_only=*/is_cpu());
  }
  return home.written;
}

Transfer Engine::store(Stored& home, const c10::Storage& bytes, Transfers after, const std::string& folder) {
  // A host that runs ahead of the device would otherwise take new pinned memory for every step.
  const bool reusable = !is_cpu() && home.written && home.value.use_count() == 1 && home.value->bytes.use_count() == 1;
  auto next = reusable ? Stored{home.value} : new_home(bytes.nbytes(), lazy::misalignment_of(bytes), folder);
  if (reusable) after.insert(after.end(), {home.written, home.read});
  const auto departure = store_part(next, 0, bytes, std::move(after));
  home = std::move(next);
  return departure;
}

void Engine::demote(Stored& home, const std::string& folder) {
  Stored filed{std::make_shared<lazy::Value>(home.value->nbytes, c10::kCPU)};
  filed.value->extent = scratch(folder)->allocate(home.value->nbytes);
  write_in_background(filed, 0, 0, home.value->bytes, {home.written}, /*is_host_only=*/false);
  home = std::move(filed);
}

bool Engine::can_map(const Stored& home) const {
  const auto& value = *home.value;
  return value.extent && could_map(value.nbytes) && home.written.has_host_finished() && !value.extent->keeps_bytes();
}

bool Engine::could_map(size_t nbytes) const { return is_cpu() && !pretends_ && nbytes >= kSmallestMapping; }
bool Engine::is_on_disk(const std::string& folder) { return !scratch(folder)->is_in_memory(); }

std::pair<c10::Storage, Transfer> Engine::map(const Stored& from, bool urgent) {
  const auto bytes = mapping_of(*from.value);
  auto read = [=, written = from.written, start = from.value->misalignment] {
    written.wait();
    read_in(static_cast<char*>(bytes.mutable_data()) - start, start + bytes.nbytes());
    return Transfer();
  };
  return {bytes, urgent ? read() : Transfer::in_background(Transfer::kReading, read, /*is_host_only=*/true)};
}

c10::Storage Engine::map_untouched(const Stored& from) { return from.written.wait(), mapping_of(*from.value); }

c10::Storage Engine::borrow_pages(size_t nbytes, size_t misalignment, const std::string& folder) {
  const size_t size = misalignment + nbytes;
  // A file of its own, so that the room goes back to the disk.
  const auto file = std::make_shared<ScratchFile>(folder.empty() ? default_folder : folder);
  const auto pages = std::make_shared<BorrowedPages>(file->allocate(size), size);
  // A kernel that goes across rows needs all of a tensor at once, so the pass and the arena give way as far as that is
  // cheap.
  const int64_t expected = nbytes < kSmallestGivenWayTo ? 0 : nbytes;
  if (expected) meter::make_room_on_this_thread(nbytes, meter::Giving::kUnplanned);
  meter::ArenaUse::count_mapped(expected);
  auto end = [pages, expected](void*) { meter::ArenaUse::count_mapped(-expected); };
  return {c10::Storage::use_byte_size_t{}, nbytes,
          c10::InefficientStdFunctionContext::makeDataPtr(pages->data() + misalignment, end, c10::kCPU)};
}

void Engine::set_scratch_folder(std::string folder) { default_folder = std::move(folder); }
void Engine::set_pinned_share(size_t nbytes) { pinned_share = nbytes; }

}  // namespace memkit::tiers
