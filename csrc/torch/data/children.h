// Which forked children are still alive. A child shares the arena's pages, so it sees every batch that was alive when
// it was forked, for as long as it lives.
#pragma once

#include <cstdint>

namespace memkit::data::children {

// All under `locks::children`.

void before_fork();
void after_fork(bool in_child);

// Children are watched only while something is visible to them.
void add_visible(int64_t blocks);

// Whether a child from one of the forks (after, until] has neither exited nor called exec.
bool any_alive(uint64_t after, uint64_t until);

// Forgets the children that are gone, or all of them.
void prune(bool all);

}  // namespace memkit::data::children
