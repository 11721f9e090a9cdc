// A file that is read long after it was opened, and must then give its old bytes or an error.
//
// Deleting or replacing the path does no harm, because the descriptor stays open. A write in place, such as
// `torch.save` to the same path, has to wait until we have a private copy. A writer in this process calls
// `prepare_for_write`. Against other processes the file is leased, so that the kernel holds them back. Where no lease
// is to be had, their writes are noticed by the size and the modification time, so there a touch counts as a write.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <memory>
#include <string>

namespace memkit {

// All throw std::runtime_error or std::system_error, with the file's name and the cause.
class StableFile {
 public:
  // Takes a duplicate of `descriptor`. A file that this process already has open for writing is copied at once.
  static std::shared_ptr<StableFile> watch(int descriptor, std::string name);
  ~StableFile();

  void read(void* into, size_t size, int64_t offset);

  // Whether `status` is that of the file, and a write to it would still reach the bytes that `read` gives.
  bool depends_on(const struct stat& status) const;
  bool has_changed() const;
  // Takes the private copy. If this throws, the write must not go ahead.
  void prepare_for_write();

 private:
  friend class LeaseKeeper;
  class Moving;

  StableFile(int descriptor, std::string name);
  bool read_if_unchanged(void* into, size_t size, int64_t offset) const;
  bool is_open_for_writing_here() const;
  int copy() const;
  void give_way_to_waiting_writer();
  bool end_lease();
  void read_from_now_on(int copy);

  const std::string name_;
  const int descriptor_;
  struct stat identity_;
  std::atomic<bool> is_private_ = false;
  std::atomic<pid_t> leased_by_ = 0, moved_by_ = 0;
};

}  // namespace memkit
