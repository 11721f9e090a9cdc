// The file system as a dry run sees it: the real one, with the run's own changes laid over it.
//
// The changes lie in a scratch folder, each under its own absolute path. A file there is the run's own copy. A folder
// there is merged with the real one. A link whose target begins with a marker says that the name has been deleted, or
// stands for a real file that has been renamed. Nothing is kept in memory, so threads and forked children share the
// view with no lock, and a process that is killed has changed no real file.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

namespace memkit::overlay {

// Where writes below a folder go.
enum class Rule : char {
  kDiverted = 'd',
  kCache = 'c',      // To the disk.
  kTemporary = 't',  // To the disk as well. The run has made it under a random name, so it holds nothing older.
};

// A name, with all links on the way to it resolved.
struct Place {
  std::string path;
  std::string real;     // The real file or folder that shows through here, if it exists. Empty if none can.
  std::string beneath;  // What `real` would be, had the run never deleted or renamed this very name.
  mode_t type = 0;      // Zero if nothing has this name.
  bool has_copy = false;
  bool is_foreign = false;  // Such as a name in /proc, which is left to the kernel.
  int error = 0;            // If the way to it is broken.
};

// Where a call can be made for real, or else the error that it must give.
struct Target {
  std::string path{};
  int error = 0;
};

// These must run with the C library's own functions, and never with the stand-ins.
class Tree {
 public:
  explicit Tree(std::string scratch);

  const std::string& scratch() const { return scratch_; }
  void set_rule(const std::string& folder, Rule rule) const;

  // `name` is relative to the descriptor `folder`, as for `openat`.
  Place find(int folder, const char* name, bool follows_link) const;
  // The path at which the program believes a real path to be.
  std::string as_seen(const std::string& actual) const;
  bool is_written_for_real(const Place& place) const;
  // Whether a real path is neither in the scratch folder nor one of the run's temporary files.
  bool outlasts_run(const std::string& actual) const;

  Target for_reading(const Place& place) const;
  // A real file is copied first, with or without its contents.
  Target for_changing(const Place& place, bool keeps_contents = true) const;
  Target for_creating(const Place& place) const;
  Target for_opening(const Place& place, int flags) const;
  // In the scratch folder, whatever the rule is.
  Target for_replacing(const Place& place) const;

  // These return an error number, or zero.
  int make_folder(const Place& place, mode_t mode) const;
  int remove(const Place& place, bool is_folder) const;
  int rename(const Place& from, const Place& to) const;
  int link(const Place& from, const Place& to) const;

  // The names in a folder, each with its `d_type`.
  std::map<std::string, unsigned char> list(const Place& folder) const;
  // The files that the run has written, or else those that it has deleted.
  std::vector<std::string> changes(bool deleted) const;

 private:
  std::string copy_of(const std::string& path) const { return changes_ + path; }
  std::string rule_file(const std::string& path) const;
  Rule rule_for(const std::string& path) const;
  Place step(const Place& folder, const std::string& name) const;
  Target in_scratch(const Place& place) const;
  Target on_disk(const Place& place) const;
  int copy_folder(const Place& folder) const;
  int hide(const Place& place) const;

  const std::string scratch_, changes_;
};

}  // namespace memkit::overlay
