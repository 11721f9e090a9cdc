// Each child inherits the writing end of a pipe of its own, so the reading end hangs up when the child is gone.
#include "core/forks.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <utility>
#include <vector>

namespace memkit::forks {
namespace {

std::atomic<uint64_t> fork_count = 0, generation = 0;
int64_t visible_blocks = 0;
int users = 0, writing_end = -1;
auto& reading_ends = *new std::map<uint64_t, int>;  // By the count of the child's fork.

void forget_all() {
  for (const auto& [fork, descriptor] : std::exchange(reading_ends, {}))
    if (descriptor >= 0) close(descriptor);
}

}  // namespace

uint64_t count() { return fork_count; }
uint64_t process() { return generation; }

void before_fork() {
  ++fork_count;
  forget_ended();
  if (visible_blocks == 0) return;
  // If there is no descriptor to spare, the child counts as alive for good.
  int ends[2] = {-1, -1};
  [[maybe_unused]] int status = pipe2(ends, O_CLOEXEC);
  reading_ends[fork_count] = ends[0];
  writing_end = ends[1];
}

void after_fork(bool in_child) {
  if (in_child) {
    ++generation;
    visible_blocks = users = 0;
    forget_all();
  } else if (writing_end >= 0) {
    close(writing_end);
  }
  writing_end = -1;
}

void add_users(int change) {
  users += change;
  users == 0 ? forget_all() : forget_ended();
}

void add_visible(int64_t blocks) { visible_blocks += blocks; }

bool any_alive(uint64_t after, uint64_t until) {
  const auto child = reading_ends.upper_bound(after);
  return child != reading_ends.end() && child->first <= until;
}

void forget_ended() {
  std::vector<pollfd> watches;
  for (const auto& [fork, descriptor] : reading_ends) watches.push_back({descriptor, POLLIN, 0});
  if (watches.empty() || poll(watches.data(), watches.size(), 0) <= 0) return;
  auto child = reading_ends.begin();
  for (const pollfd& watch : watches) {
    if (watch.revents) close(watch.fd);
    child = watch.revents ? reading_ends.erase(child) : std::next(child);
  }
}

}  // namespace memkit::forks
