// Every lock that the whole process shares, in the order in which they are taken.
//
// A thread that holds one may take only those below it. The GIL is outside the order: nobody waits for the first
// five while holding the GIL, so their holders may need it, as they do whenever they drop a tensor's last reference.
// A driver's lock, which is Python's, comes before them all.
// Between `page_locks` and `host_blocks` come the locks of single objects: the capture gate, the pinned pool, a scratch
// file, and torch's own allocators. All are leaked, since tensors die after static destructors have run.
#pragma once

#include <Python.h>

#include <mutex>

namespace memkit {

// Lets other threads have the GIL meanwhile, if this one holds it.
template <class Work>
void without_gil(Work work) {
  struct Released {
    PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    ~Released() noexcept(false) {
      if (state) PyEval_RestoreThread(state);
    }
  } released;
  work();
}

// For code that torch calls from anywhere.
class ReentrantLock {
 public:
  explicit ReentrantLock(bool holders_may_need_gil = true) : holders_may_need_gil_(holders_may_need_gil) {}

  void lock() {
    if (!holders_may_need_gil_) return mutex_->lock();
    if (!mutex_->try_lock()) without_gil([this] { mutex_->lock(); });
  }
  bool try_lock() { return mutex_->try_lock(); }
  void unlock() { mutex_->unlock(); }
  // In a forked child, where the thread that held it is not.
  void abandon() { mutex_ = new std::recursive_mutex; }

 private:
  const bool holders_may_need_gil_;
  std::recursive_mutex* mutex_ = new std::recursive_mutex;
};

namespace locks {

// The pool, the tiers and every tape. Within the pool, take it through `pool::Lock`.
inline ReentrantLock& residency = *new ReentrantLock;
// All recipes, and every change of a lazy storage's state. Take it through `lazy::RecipeLock`.
inline ReentrantLock& recipes = *new ReentrantLock;
// Dropped device memory that waits for other streams.
inline ReentrantLock& pending = *new ReentrantLock;
// The cached list of the device allocator's segments.
inline ReentrantLock& segments = *new ReentrantLock;
// Memory that `pin_` has locked where it lies.
inline ReentrantLock& page_locks = *new ReentrantLock;
// The CPU allocator's live blocks. Its waiters keep the GIL, since torch may allocate under a lock of its own.
inline ReentrantLock& host_blocks = *new ReentrantLock(/*holders_may_need_gil=*/false);

inline ReentrantLock* const kReentrant[] = {&residency, &recipes, &pending, &segments, &page_locks, &host_blocks};

// Next comes `forks::lock`, from `core/forks.h`. The holders of that lock and of the last two wait for nothing else,
// and their waiters keep the GIL: giving that up under an allocator's lock would deadlock.

// All that meters, accounts and `track` keep about blocks. Allocators take it under their own locks.
inline std::mutex& watchers = *new std::mutex;
// The arena of large CPU blocks.
inline std::mutex& arena = *new std::mutex;

}  // namespace locks
}  // namespace memkit
