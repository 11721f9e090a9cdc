// Each child inherits the writing end of a pipe of its own, so the reading end hangs up when the child is gone.
#include "torch/data/children.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <map>

#include "torch/fork.h"

namespace memkit::data::children {
namespace {

int64_t visible_blocks = 0;
int writing_end = -1;
auto& children = *new std::map<uint64_t, int>;

}  // namespace

void before_fork() {
  prune(/*all=*/false);
  if (visible_blocks == 0) return;
  // If there is no descriptor to spare, the child counts as alive for good.
  int ends[2] = {-1, -1};
  [[maybe_unused]] int status = pipe2(ends, O_CLOEXEC);
  children[fork::count()] = ends[0];
  writing_end = ends[1];
}

void after_fork(bool in_child) {
  if (in_child) {
    visible_blocks = 0;
    prune(/*all=*/true);
  } else if (writing_end >= 0) {
    close(writing_end);
  }
  writing_end = -1;
}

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

}  // namespace memkit::data::children
