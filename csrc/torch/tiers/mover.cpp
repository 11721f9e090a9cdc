#include "torch/tiers/mover.h"

#include "torch/current_stream.h"
#include "torch/dry_run/interceptor.h"
#include "torch/dry_run/placeholders.h"
#include "torch/lazy/buffers.h"

namespace memkit::tiers {
namespace {

// All that may still touch the buffer's memory. The allocator hands out blocks that the owner's kernels may be using.
Transfers uses_of(const Buffer& buffer) {
  Transfers uses{buffer.has_arrived ? Transfer() : buffer.arrival};
  if (buffer.owner) uses.push_back(Transfer::end_of(*buffer.owner));
  for (auto stream : buffer.other_streams) uses.push_back(Transfer::end_of(stream));
  return uses;
}

}  // namespace

Mover::Mover(c10::Device device, std::string folder)
    : device_(device), folder_(std::move(folder)), is_dry_(dry_run::intercepts_this_thread()) {}

void Mover::allocate(Buffer& buffer, size_t nbytes, const Runs& runs) {
  if (is_dry_) {
    const auto placeholder = dry_run::make({int64_t(nbytes)}, {1}, c10::kByte, device_);
    dry_run::add_flags(placeholder, dry_run::kMadeUp);
    buffer.resident = placeholder.storage();
  } else {
    const size_t start = runs.is_one() ? (misalignment(buffer) + runs.offset) % lazy::alignment_on(device_) : 0;
    buffer.resident = lazy::allocate(nbytes, device_, nullptr, start);
  }
  buffer.owner = current_stream(device_);
}

void Mover::fetch(Buffer& buffer, bool urgent, const Runs& runs) {
  buffer.arrival = engine().fetch(buffer.home, buffer.resident, uses_of(buffer), urgent, runs);
  if (buffer.home.value->bytes) buffer.home.read = buffer.arrival;
  moved_bytes_ += buffer.resident.nbytes();
}

void Mover::map(Buffer& buffer, bool urgent) {
  std::tie(buffer.resident, buffer.arrival) = engine().map(buffer.home, urgent);
  moved_bytes_ += buffer.resident.nbytes();
}

void Mover::use(Buffer& buffer, c10::Stream stream) {
  if (buffer.owner && stream != buffer.owner && !std::ranges::count(buffer.other_streams, stream))
    buffer.other_streams.push_back(stream);
  if (buffer.has_arrived && stream == buffer.owner) return;
  buffer.arrival.order_before(stream);
  buffer.has_arrived |= stream == buffer.owner;
}

void Mover::count_write(const Buffer& buffer, const Stored& home) {
  stored_bytes_ += buffer.resident.nbytes();
  moved_bytes_ += buffer.resident.nbytes();
  if (home.value->extent) bytes_written_to_disk_ += buffer.resident.nbytes();
}

void Mover::count_use_in_place(const Stored& home, size_t nbytes, bool writes) {
  moved_bytes_ += nbytes;
  if (writes && home.value->extent) bytes_written_to_disk_ += nbytes;
}

void Mover::write_back(Buffer& buffer) {
  buffer.departure = engine().store(buffer.home, buffer.resident, uses_of(buffer), folder_);
  count_write(buffer, buffer.home);
  buffer.is_dirty = false;
}

void Mover::write_part(Buffer& buffer, Stored& home, const Runs& runs) {
  buffer.departure = engine().store_part(home, runs, buffer.resident, uses_of(buffer));
  count_write(buffer, home);
}

void Mover::demote(Buffer& buffer) {
  engine().demote(buffer.home, folder_);
  bytes_written_to_disk_ += buffer.home.value->nbytes;
}

void Mover::release(Buffer& buffer) {
  if (!buffer.resident) return;
  // Once the host's part of the arrival is done, whatever comes next for this memory can be queued behind the rest.
  buffer.arrival.wait_for_host();
  // What is left of a dry run may die after its made-up GPU has gone.
  const auto owner =
      buffer.owner.value_or(is_dry_ ? c10::Stream(c10::Stream::DEFAULT, device_) : current_stream(device_));
  for (auto stream : buffer.other_streams) Transfer::end_of(stream).order_before(owner);
  if (buffer.has_arrived) buffer.arrival = {};
  // `record_stream` would do, but it keeps a block from reuse until the host learns that the copy has ended.
  if (buffer.arrival || buffer.departure) {
    leaving_bytes_ += buffer.resident.nbytes();
    leaving_.push_back({std::move(buffer.resident), owner, {buffer.departure, buffer.arrival}});
  }
  buffer = {.home = std::move(buffer.home)};
  allow_leaving(most_leaving_);
}

void Mover::allow_leaving(int64_t nbytes) {
  most_leaving_ = nbytes;
  auto has_left = [&](const Leaving& each) {
    return device_.is_cpu() && std::ranges::all_of(each.copies, &Transfer::has_host_finished);
  };
  while (!leaving_.empty() && (leaving_bytes_ > most_leaving_ || has_left(leaving_.front()))) {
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
