#pragma once

#include <Python.h>
#include <pthread.h>

#include <mutex>
#include <vector>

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

// A recursive mutex for code that torch calls from anywhere. Only for objects with static storage.
//
// Nobody waits for it while holding the GIL, so its holder may safely need the GIL, as it does whenever it drops the
// last C++ reference to a tensor. A forked child gets it unlocked, since the thread that held it is not there.
class ForkSafeMutex {
 public:
  ForkSafeMutex() {
    static auto& all = *new std::vector<ForkSafeMutex*>;
    if (all.empty()) {
      pthread_atfork(nullptr, nullptr, [] {
        for (auto* each : all) each->mutex_ = new std::recursive_mutex;
      });
    }
    all.push_back(this);
  }

  void lock() {
    if (!mutex_->try_lock()) without_gil([this] { mutex_->lock(); });
  }

  void unlock() { mutex_->unlock(); }

 private:
  std::recursive_mutex* mutex_ = new std::recursive_mutex;
};

}  // namespace memkit
