// Which line of the user's code, and which operator, each thread is running.
//
// An allocator reports a block under its own lock, where the GIL must not be taken. So Python's stack is read before
// that, as each outermost operator begins.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace memkit::meter {

using SiteId = uint32_t;  // 0 is unknown.

struct Site {
  std::string file;  // In the file system's encoding.
  int line = 0;
  std::string op;
};

// Whether the site's operator puts tensors end to end, so that its result can hold the results of earlier steps.
inline bool concatenates(SiteId site) { return site & 1; }

// Of this thread's latest operator. A thread that runs no Python, such as autograd's, works for the latest that did.
SiteId current_site();

// The rest need the GIL.

Site describe(SiteId site);
// The user's line is the innermost outside all of these folders, or else the innermost outside `runtime`.
void set_foreign_folders(std::vector<std::string> runtime, std::vector<std::string> libraries);
// For the blocks that are allocated with no operator, as compiled code's are.
void note_site(const char* op);

void start_noting_sites();
void stop_noting_sites();

}  // namespace memkit::meter
