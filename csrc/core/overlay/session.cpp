#include "core/overlay/session.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/overlay/listings.h"

namespace memkit::overlay {
namespace {

struct Session {
  Tree tree;
  std::vector<pid_t> spared_threads;
  pid_t process = getpid();
};

// A session is never freed, since another thread may be in the middle of a call as it ends.
std::atomic<const Session*> session = nullptr;
RedirectedImports* imports = nullptr;
thread_local bool is_bypassed = false;

const Session* current_session() {
  const Session* now = session;
  // A forked child, such as a persistent worker, may outlive the overlay.
  return now && (now->process == getpid() || access(now->tree.scratch().c_str(), F_OK) == 0) ? now : nullptr;
}

}  // namespace

void begin(std::string scratch, std::vector<pid_t> spared_threads) {
  end();  // One that a forked child has inherited.
  session = new Session{Tree(std::move(scratch)), std::move(spared_threads)};
  imports = new RedirectedImports(stand_ins());
}

void cover_new_libraries() {
  if (imports) imports->cover_new_libraries();
}

void end() {
  session = nullptr;
  delete std::exchange(imports, nullptr);
  forget_listings();
}

const Tree* current_tree() {
  const Session* now = current_session();
  return now ? &now->tree : nullptr;
}

bool diverts(const std::string& path) {
  const Entered entered;
  if (!entered.tree) return false;
  const Place place = entered.tree->find(AT_FDCWD, path.c_str(), /*follows_link=*/true);
  return !place.is_foreign && !entered.tree->is_written_for_real(place);
}

bool exchange_bypass(bool is_on) { return std::exchange(is_bypassed, is_on); }

Entered::Entered() : was_bypassed_(exchange_bypass(true)) {
  const Session* now = was_bypassed_ ? nullptr : current_session();
  if (now && !std::ranges::count(now->spared_threads, gettid())) tree = &now->tree;
}

}  // namespace memkit::overlay
