// Which forked children are still alive. A child shares the arena's pages, so it sees every batch that was alive when
// it was forked, for as long as it lives.
#pragma once

#include <cstdint>
#include <mutex>

namespace memkit::data::forks {

// Guards all of this, and is held across every fork.
std::mutex& mutex();

// The number of forks so far.
uint64_t count();

// Children are watched only while something is visible to them.
void add_visible(int64_t blocks);

// Whether a child from one of the forks (after, until] has neither exited nor called exec.
bool any_alive(uint64_t after, uint64_t until);

// Forgets the children that are gone, or all of them.
void prune(bool all);

}  // namespace memkit::data::forks
