#include "torch/pinned/fences.h"

#include "torch/event.h"

namespace memkit::pinned {
namespace {

// Creating and destroying events is slow, so they are reused.
class EventFences final : public FenceSource {
 public:
  std::unique_ptr<Fence> place(StreamId id) noexcept override try {
    c10::Stream stream(c10::Stream::UNSAFE, {c10::kCUDA, static_cast<c10::DeviceIndex>(id.device)}, id.id);
    return std::make_unique<EventFence>(*this, id.device, record(stream));
  } catch (const std::exception&) {
    return nullptr;  // As at exit, when the driver has shut down.
  }

 private:
  struct EventFence final : Fence {
    EventFence(EventFences& owner, int64_t device, Event event)
        : owner(owner), device(device), event(std::move(event)) {}

    ~EventFence() override {
      std::lock_guard lock(owner.mutex_);
      owner.spares_[device].push_back(std::move(event));
    }

    bool passed() noexcept override try { return event.passed(); } catch (const std::exception&) {
      return false;
    }

    EventFences& owner;
    int64_t device;
    Event event;
  };

  Event record(c10::Stream stream) {
    std::unique_lock lock(mutex_);
    auto& spares = spares_[stream.device_index()];
    if (spares.empty()) return lock.unlock(), Event(stream);
    Event event = std::move(spares.back());
    spares.pop_back();
    lock.unlock();
    event.record(stream);
    return event;
  }

  std::mutex mutex_;
  std::map<int64_t, std::vector<Event>> spares_;
};

}  // namespace

StreamId id_of(c10::Stream stream) { return {stream.device_index(), stream.id()}; }

FenceSource& event_fences() {
  static auto* fences = new EventFences;
  return *fences;
}

}  // namespace memkit::pinned
