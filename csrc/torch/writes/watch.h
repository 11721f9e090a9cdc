// Hearing that a storage is about to be written, by whatever path.
//
// Version counters miss `.data`, fused optimizers and raw pointers. But every writer first asks the storage for a
// mutable address, and there torch has a hook, which it made for copy-on-write. A reader may ask for one too, so a
// watch that has fired means "perhaps written". It cannot see an address that was taken before it began.
//
// Older torch has no hook. There a storage can be made copy-on-write with no second owner, which shows afterwards that
// it was asked.
#pragma once

#include <c10/core/Storage.h>

#include <functional>
#include <memory>
#include <vector>

namespace memkit::writes {

template <class Storage>
concept HasHook = requires(Storage& storage) { storage.has_materializer(); };
inline constexpr bool kTorchHasHook = HasHook<c10::StorageImpl>;

struct Watched;

// All of these take `locks::residency`.
class Watch {
 public:
  // It fires once. If that is in time, `before_write` is called, on the writer's thread and under the lock. Without
  // `hooks`, it hears only what is announced.
  Watch(const c10::Storage& storage, std::function<void()> before_write, bool hooks = true);
  Watch(const Watch&) = delete;
  ~Watch();

  bool has_fired() const;
  // Whether it will hear of writers that announce nothing.
  bool is_hooked() const;

 private:
  friend struct Watched;
  friend class Pause;

  std::shared_ptr<Watched> watched_;
  std::function<void()> before_write_;
  bool fired_ = false;
};

// Fires the storage's watches, for a write that the hook will not report.
void announce(const c10::Storage& storage, const Watch* except = nullptr);

// Tells the allocator that `stream` uses the storage. Torch's own call does nothing for one that is copy-on-write.
// It takes no lock, and fires no watch.
void record_stream(const c10::Storage& storage, c10::Stream stream);

// While it lives, the hook is off for the storages added. For kernels that are known only to read them.
class Pause {
 public:
  Pause() = default;
  Pause(const Pause&) = delete;
  ~Pause();

  void add(const c10::Storage& storage);

 private:
  std::vector<std::shared_ptr<Watched>> paused_;
};

}  // namespace memkit::writes
