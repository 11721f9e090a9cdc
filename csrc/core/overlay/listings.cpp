#include "core/overlay/listings.h"

#include <unistd.h>

#include <atomic>
#include <mutex>

#include "core/overlay/session.h"

namespace memkit::overlay {
namespace {

struct Listings {
  struct Listing {
    std::vector<std::pair<std::string, unsigned char>> names;
    size_t next = 0;
    dirent entry{};
  };

  // A forked child starts again, since the holder of the lock may be gone.
  static Listings& of_this_process() {
    static std::atomic<Listings*> latest = new Listings;
    Listings* known = latest;
    if (known->process != getpid()) latest.compare_exchange_strong(known, new Listings);
    return *latest;
  }

  const pid_t process = getpid();
  std::mutex mutex;
  std::map<DIR*, Listing> by_stream;
};

}  // namespace

void forget_listing(DIR* stream) {
  auto& listings = Listings::of_this_process();
  std::lock_guard lock(listings.mutex);
  listings.by_stream.erase(stream);
}

DIR* start_listing(DIR* stream) {
  if (!stream) return stream;
  forget_listing(stream);
  const Entered entered;
  const Place folder = entered.tree ? entered.tree->find(dirfd(stream), ".", true) : Place();
  if (!folder.has_copy || folder.is_foreign) return stream;
  const auto names = entered.tree->list(folder);
  auto& listings = Listings::of_this_process();
  std::lock_guard lock(listings.mutex);
  auto& listed = listings.by_stream[stream].names = {{".", DT_DIR}, {"..", DT_DIR}};
  listed.insert(listed.end(), names.begin(), names.end());
  return stream;
}

dirent* read_listing(DIR* stream) {
  auto& listings = Listings::of_this_process();
  std::unique_lock lock(listings.mutex);
  const auto found = listings.by_stream.find(stream);
  if (found == listings.by_stream.end()) {
    lock.unlock();
    return readdir(stream);
  }
  auto& [names, next, entry] = found->second;
  if (next == names.size()) return nullptr;
  const auto& [name, type] = names[next++];
  entry = {.d_ino = next, .d_off = off_t(next), .d_reclen = sizeof entry, .d_type = type, .d_name = {}};
  name.copy(entry.d_name, sizeof entry.d_name - 1);
  return &entry;
}

void forget_listings() {
  auto& listings = Listings::of_this_process();
  std::lock_guard lock(listings.mutex);
  listings.by_stream.clear();
}

}  // namespace memkit::overlay
