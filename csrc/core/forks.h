// Counting forks, and knowing which forked children are still alive.
//
// A child shares files and shared mappings with its parent. So it can read every DataLoader batch and every part of a
// scratch file that was in use when it was forked, and the parent must not reuse those until the child is gone.
#pragma once

#include <cstdint>
#include <mutex>

namespace memkit::forks {

// The forks so far, of this process and its ancestors. It grows on both sides, so what was made at a lower count may
// be shared with another process.
uint64_t count();

// Changes only in a child. There the parent's threads are gone, and its use of CUDA is lost.
uint64_t process();

// All that follows needs this lock, which is held across a fork.
inline std::mutex& lock = *new std::mutex;

void before_fork();
void after_fork(bool in_child);

// A user is anything that may yet call `any_alive`. When the last one has gone, all children are forgotten.
void add_users(int change);
// Watching a child takes a descriptor, so a child is watched only if some block is visible to it.
void add_visible(int64_t blocks);

// Whether a child from one of the forks (after, until] had neither exited nor called exec at the last `forget_ended`.
bool any_alive(uint64_t after, uint64_t until);
void forget_ended();

}  // namespace memkit::forks
