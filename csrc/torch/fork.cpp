#include "torch/fork.h"

#include <pthread.h>

#include "core/borrowed_pages.h"
#include "core/forks.h"
#include "torch/locks.h"
#include "torch/pinned/host_allocator.h"

namespace memkit::fork {
namespace {

// Only the locks whose holders wait for nothing are held across a fork. Another's holder may be waiting for the GIL,
// which the forking thread has.
void before() {
  forks::lock.lock();
  locks::watchers.lock();
  locks::arena.lock();
  BorrowedPages::before_fork();
  forks::before_fork();
}

void release() {
  locks::arena.unlock();
  locks::watchers.unlock();
  forks::lock.unlock();
}

void in_parent() {
  forks::after_fork(/*in_child=*/false);
  BorrowedPages::after_fork(/*in_child=*/false);
  release();
}

void in_child() {
  for (auto* lock : locks::kReentrant) lock->abandon();
  pinned::abandon_pool();
  forks::after_fork(/*in_child=*/true);
  BorrowedPages::after_fork(/*in_child=*/true);
  release();
}

}  // namespace

void install_handlers() { [[maybe_unused]] static int once = pthread_atfork(&before, &in_parent, &in_child); }

}  // namespace memkit::fork
