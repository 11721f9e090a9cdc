#include "torch/pinned/fences.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

namespace memkit::pinned {
namespace {

// Creating and destroying events is slow, so they are reused.
class EventFences final : public FenceSource {
 public:
  std::unique_ptr<Fence> place(StreamId id) noexcept override try {
    c10::Stream stream(c10::Stream::UNSAFE, {c10::kCUDA, static_cast<c10::DeviceIndex>(id.device)}, id.id);
    // Recording switches back to the current device, and would open it if this thread has never chosen one.
    c10::DeviceGuard guard(stream.device());
    auto fence = std::make_unique<EventFence>(*this, id.device, take_spare(id.device));
    fence->event.record(stream);
    return fence;
  } catch (const std::exception&) {
    return nullptr;  // As at exit, when the driver has shut down.
  }

 private:
  struct EventFence final : Fence {
    EventFence(EventFences& owner, int64_t device, c10::Event event)
        : owner(owner), device(device), event(std::move(event)) {}

    ~EventFence() override {
      std::lock_guard lock(owner.mutex_);
      owner.spares_[device].push_back(std::move(event));
    }

    bool passed() noexcept override try { return event.query(); } catch (const std::exception&) {
      return false;
    }

    EventFences& owner;
    int64_t device;
    c10::Event event;
  };

  c10::Event take_spare(int64_t device) {
    std::lock_guard lock(mutex_);
    auto& spares = spares_[device];
    if (spares.empty()) return c10::Event(c10::kCUDA);
    c10::Event event = std::move(spares.back());
    spares.pop_back();
    return event;
  }

  std::mutex mutex_;
  std::map<int64_t, std::vector<c10::Event>> spares_;
};

}  // namespace

StreamId id_of(c10::Stream stream) { return {stream.device_index(), stream.id()}; }

FenceSource& event_fences() {
  static auto* fences = new EventFences;
  return *fences;
}

}  // namespace memkit::pinned
