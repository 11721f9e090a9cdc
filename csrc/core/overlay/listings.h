// Reading a folder through the overlay. The stream of a folder that has changes gives the merged names in place of its
// own.
#pragma once

#include <dirent.h>

namespace memkit::overlay {

// For a stream that has just been opened or is being rewound. Returns it, also if it is null.
DIR* start_listing(DIR* stream);
// In the place of `readdir`.
dirent* read_listing(DIR* stream);
void forget_listing(DIR* stream);
void forget_listings();

}  // namespace memkit::overlay
