// While an overlay is on, what this process writes goes to a scratch folder, and it reads back what it wrote.
//
//   tree.h       the real files with the changes laid over them
//   calls.cpp    a stand-in for each function of the C library that takes a path
//   listings.h   what those give for the names in a folder
//   imports.h    making every loaded library call the stand-ins
#pragma once

#include "core/overlay/imports.h"
#include "core/overlay/tree.h"

namespace memkit::overlay {

// These three must not run at the same time.
// `spared_threads` go on using the real files. The caller makes the scratch folder, and deletes it afterwards.
void begin(std::string scratch, std::vector<pid_t> spared_threads);
void cover_new_libraries();
void end();

// Null if there is no overlay.
const Tree* current_tree();
// Whether this thread's write to the path would go to the scratch folder.
bool diverts(const std::string& path);
// While it is set, this thread uses the real files. Returns the earlier setting.
bool exchange_bypass(bool is_on);

// For one call. Meanwhile the libraries that the call itself uses reach the real files.
class Entered {
 public:
  Entered();
  Entered(const Entered&) = delete;
  ~Entered() { exchange_bypass(was_bypassed_); }

  // Null if this thread is to use the real files.
  const Tree* tree = nullptr;

 private:
  const bool was_bypassed_;
};

// In calls.cpp.
const StandIns& stand_ins();

}  // namespace memkit::overlay
