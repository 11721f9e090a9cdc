// Each child inherits the writing end of a pipe of its own, so the reading end hangs up when the child is gone.
#include "torch/data/forks.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <map>

namespace memkit::data::forks {
namespace {

uint64_t forks_made = 0;
int64_t visible_blocks = 0;
int writing_end = -1;
auto& children = *new std::map<uint64_t, int>;

void before_fork() {
  mutex().lock();
  ++forks_made;
  prune(/*all=*/false);
  if (visible_blocks == 0) return;
  // If there is no descriptor to spare, the child counts as alive for good.
  int ends[2] = {-1, -1};
  [[maybe_unused]] int status = pipe2(ends, O_CLOEXEC);
  children[forks_made] = ends[0];
  writing_end = ends[1];
}

void in_parent() {
  if (writing_end >= 0) close(writing_end);
  writing_end = -1;
  mutex().unlock();
}

void in_child() {
  writing_end = -1;
  visible_blocks = 0;
  prune(/*all=*/true);
  mutex().unlock();
}

}  // namespace

std::mutex& mutex() {
  static auto* instance = (pthread_atfork(&before_fork, &in_parent, &in_child), new std::mutex);
  return *instance;
}

uint64_t count() { return forks_made; }

void add_visible(int64_t blocks) { visible_blocks += blocks; }

bool any_alive(uint64_t after, uint64_t until) {
  auto child = children.upper_bound(after);
  return child != children.end() && child->first <= until;
}

void prune(bool all) {
  std::erase_if(children, [&](const auto& child) {
    pollfd watch{child.second, POLLIN, 0};
    const bool gone = all || poll(&watch, 1, 0) > 0;
    if (gone && child.second >= 0) close(child.second);
    return gone;
  });
}

}  // namespace memkit::data::forks
