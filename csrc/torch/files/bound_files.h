// The files that lazy tensors are bound to, and this process's own writes to them.
//
// A save empties its file first, and reads its tensors afterwards. A lease cannot protect a file on NFS, another user's
// file, or a forked child. So each bound file is copied before Python opens it for writing. These need the GIL.
#pragma once

#include "core/stable_file.h"

namespace memkit::files {

std::shared_ptr<StableFile> bind_file(int descriptor, std::string name);

// For a writer that opens its file from C++, where Python's audit events do not show it. Unless the writer
// `has_read_its_tensors`, this raises if tensors that are bound to the file cannot be read any more.
void prepare_for_write(const std::string& path, bool has_read_its_tensors);

}  // namespace memkit::files
