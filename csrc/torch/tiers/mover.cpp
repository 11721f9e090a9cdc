#include "torch/tiers/mover.h"

#include "torch/current_stream.h"
#include "torch/dry_run/interceptor.h"
#include "torch/dry_run/placeholders.h"
#include "torch/lazy/buffers.h"

namespace memkit::tiers {

Mover::Mover(c10::Device device, std::string folder)
    : device_(device), folder_(std::move(folder)), is_dry_(dry_run::intercepts_this_thread()) {}

void Mover::add_stream(c10::Stream stream) {
  if (!std::ranges::count(streams_, stream)) streams_.push_back(stream);
}

// What may still touch memory that this mover has had: its streams' kernels, and its write-backs, which run in order.
Transfers Mover::earlier_uses() const {
  // On the CPU, memory is freed only once its copies have ended, so a read need not wait for a write.
  if (device_.is_cpu()) return {};
  Transfers uses{last_write_back_};
  for (auto stream : streams_) uses.push_back(Transfer::end_of(stream));
  return uses;
}

void Mover::allocate(Buffer& buffer, size_t nbytes, size_t offset) {
  if (is_dry_) {
    const auto placeholder = dry_run::make({int64_t(nbytes)}, {1}, c10::kByte, device_);
    dry_run::add_flags(placeholder, dry_run::kMadeUp);
    buffer.resident = placeholder.storage();
  } else {
    const size_t start = device_.is_cpu() ? (misalignment(buffer) + offset) % 64 : 0;
    buffer.resident = lazy::allocate(nbytes, device_, nullptr, start);
  }
  // The allocator hands out blocks that this stream's kernels may still be using.
  add_stream(buffer.owner.emplace(current_stream(device_)));
}

void Mover::fetch(Buffer& buffer, bool urgent, size_t offset) {
  buffer.arrival = engine().fetch(buffer.home, buffer.resident, earlier_uses(), urgent, offset);
  moved_bytes_ += buffer.resident.nbytes();
}

void Mover::map(Buffer& buffer, bool urgent) {
  std::tie(buffer.resident, buffer.arrival) = engine().map(buffer.home, earlier_uses(), urgent);
  moved_bytes_ += buffer.resident.nbytes();
}

void Mover::use(Buffer& buffer, c10::Stream stream) {
  add_stream(stream);
  if (buffer.owner && stream != buffer.owner && !std::ranges::count(buffer.other_streams, stream))
    buffer.other_streams.push_back(stream);
  buffer.arrival.order_before(stream);
}

void Mover::count_write(const Buffer& buffer, const Stored& home) {
  moved_bytes_ += buffer.resident.nbytes();
  if (home.value->extent) bytes_written_to_disk_ += buffer.resident.nbytes();
}

void Mover::count_use_in_place(const Stored& home, size_t nbytes, bool writes) {
  moved_bytes_ += nbytes;
  if (writes && home.value->extent) bytes_written_to_disk_ += nbytes;
}

void Mover::write_back(Buffer& buffer) {
  if (buffer.owner) add_stream(*buffer.owner);
  buffer.home = engine().store(buffer.resident, earlier_uses(), buffer.home, folder_);
  count_write(buffer, buffer.home);
  last_write_back_ = buffer.home.written;
  buffer.is_dirty = false;
}

void Mover::write_part(Buffer& buffer, Stored& home, size_t offset) {
  engine().store_part(home, offset, buffer.resident, earlier_uses());
  count_write(buffer, home);
  last_write_back_ = buffer.home.written = home.written;
}

void Mover::make_clean(Buffer& buffer) {
  // Once the host's part of the arrival is done, whatever comes next for this memory is queued behind the rest.
  buffer.arrival.wait_for_host();
  if (buffer.is_dirty) write_back(buffer);
  if (!buffer.home.value || !buffer.home.value->extent) return;
  // Even with its blocks taken ahead, a write to a file can fail.
  try {
    buffer.home.written.wait();
  } catch (...) {
    buffer.is_dirty = true;
    buffer.home.written = {};
    throw;
  }
}

void Mover::release(Buffer& buffer) {
  if (!buffer.resident) return;
  buffer.arrival.wait_for_host();
  if (buffer.owner) {
    for (auto stream : buffer.other_streams) Transfer::end_of(stream).order_before(*buffer.owner);
    // `record_stream` would do, but it keeps a block from reuse until the host learns that the copy has ended.
    if (buffer.arrival || buffer.home.written) {
      leaving_bytes_ += buffer.resident.nbytes();
      leaving_.push_back({std::move(buffer.resident), *buffer.owner, {buffer.home.written, buffer.arrival}});
    }
  }
  buffer = {.home = std::move(buffer.home)};
  allow_leaving(most_leaving_);
}

void Mover::allow_leaving(int64_t nbytes) {
  most_leaving_ = nbytes;
  while (!leaving_.empty() && leaving_bytes_ > most_leaving_) {
    const auto oldest = std::move(leaving_.front());
    leaving_.pop_front();
    leaving_bytes_ -= oldest.bytes.nbytes();
    for (const auto& copy : oldest.copies) copy.order_before_unless_failed(oldest.owner);
  }
}

void Mover::for_each_leaving(c10::function_ref<void(const c10::Storage&)> visit) const {
  for (const auto& each : leaving_) visit(each.bytes);
}

}  // namespace memkit::tiers
