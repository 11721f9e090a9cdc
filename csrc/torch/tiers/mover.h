// Moves buffers between a device and their homes in a tier, and keeps the device's streams in order meanwhile.
//
// A mover decides nothing. Which buffers move, and when, is the business of its owner: an account of the pool, or a
// tape. Everything here needs `locks::residency`.
#pragma once

#include <deque>

#include "torch/tiers/engine.h"

namespace memkit::tiers {

struct Buffer {
  c10::Storage resident{};                   // Its memory, while it is on the device or on its way there.
  Stored home{};                             // The way back: a file, pinned memory or a recipe.
  bool is_dirty = false;                     // Whether the resident bytes differ from those in the home.
  Transfer arrival{}, departure{};           // The latest copies to and from its memory.
  bool has_arrived = false;                  // Whether its owner has been made to wait for the arrival.
  std::optional<c10::Stream> owner{};        // The stream whose allocator gets the memory back. A mapping has none.
  std::vector<c10::Stream> other_streams{};  // Those that have used the memory besides.
};

class Mover {
 public:
  // Files go to `folder`, or to the default folder if that is empty.
  Mover(c10::Device device, std::string folder);

  // Whether it was made in a dry run. Then its memory is placeholders, and nothing is copied.
  bool is_dry() const { return is_dry_; }
  const std::string& folder() const { return folder_; }
  void set_folder(std::string folder) { folder_ = std::move(folder); }
  Engine& engine() const { return is_dry_ ? Engine::pretending() : Engine::of(device_); }

  // Gives the buffer memory of its own, on the current stream. It may stand for some runs of its home.
  void allocate(Buffer& buffer, size_t nbytes, const Runs& runs = {});
  // Starts filling the buffer's memory from its home, once what is queued on the current stream has run.
  void fetch(Buffer& buffer, bool urgent, const Runs& runs = {});
  // Takes the place of `allocate` and `fetch`, if `engine().can_map` the buffer's home.
  void map(Buffer& buffer, bool urgent);
  // Must come before `stream` reads or writes the buffer.
  void use(Buffer& buffer, c10::Stream stream);
  // Starts copying the buffer to a new home. It stays resident.
  void write_back(Buffer& buffer);
  // Starts copying the buffer to a part of a home that has been made for it.
  void write_part(Buffer& buffer, Stored& home, const Runs& runs);
  // Starts moving the home of an absent buffer from pinned memory to a file.
  void demote(Buffer& buffer);
  // Gives up the buffer's memory. While a copy still uses that memory, it is leaving.
  void release(Buffer& buffer);
  // Frees what is leaving until at most `nbytes` are left. The streams wait for the copies, and on the CPU the host.
  void allow_leaving(int64_t nbytes);

  int64_t leaving_bytes() const { return leaving_bytes_; }
  // A kernel is given the home itself.
  void count_use_in_place(const Stored& home, size_t nbytes, bool writes);
  // In both directions.
  int64_t moved_bytes() const { return moved_bytes_; }
  int64_t stored_bytes() const { return stored_bytes_; }
  int64_t bytes_written_to_disk() const { return bytes_written_to_disk_; }
  // How far past an aligned address the buffer's memory must start, so that kernels give the bits that they gave.
  size_t misalignment(const Buffer& buffer) const {
    return device_.is_cpu() && buffer.home.value ? buffer.home.value->misalignment : 0;
  }
  void for_each_leaving(c10::function_ref<void(const c10::Storage&)> visit) const;

 private:
  struct Leaving {
    c10::Storage bytes;
    c10::Stream owner;
    Transfers copies;
  };

  void count_write(const Buffer& buffer, const Stored& home);

  const c10::Device device_;
  std::string folder_;
  const bool is_dry_;
  std::deque<Leaving> leaving_;
  int64_t leaving_bytes_ = 0, most_leaving_ = 0, moved_bytes_ = 0, stored_bytes_ = 0, bytes_written_to_disk_ = 0;
};

}  // namespace memkit::tiers
