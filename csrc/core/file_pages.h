// A mapped file's pages stay in the process once they have been read, so reading a mapped checkpoint through would take
// as much resident memory as the file has.
#pragma once

#include <cstddef>

namespace memkit {

// Hands the pages that lie wholly in the range back to the page cache, if they are still the file's own. No byte
// changes, provided that no thread writes to the range meanwhile.
void shed_file_pages(const void* start, size_t nbytes);

}  // namespace memkit
