#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

namespace memkit {

// A point in an accelerator's stream.
//
// Torch's event switches to its own device and back for each call. Up to 2.11 that opens a context on the thread's
// current device, which on a thread that never chose one is GPU 0, for every rank. A device guard does not.
class Event {
 public:
  explicit Event(c10::Stream stream) : device_(stream.device()), event_(device_.type()) { record(stream); }
  Event(Event&&) = default;
  Event& operator=(Event&&) = delete;
  ~Event() {
    try {
      if (!event_.eventId()) return;
      c10::DeviceGuard guard(device_);
      c10::Event doomed(std::move(event_));
    } catch (const c10::Error&) {
      // The driver has shut down.
    }
  }

  // Moves it to the end of a stream of the same device.
  void record(c10::Stream stream) {
    c10::DeviceGuard guard(device_);
    event_.record(stream);
  }

  // Makes `stream` wait for it. The host goes on.
  void block(c10::Stream stream) const {
    c10::DeviceGuard guard(stream.device());
    event_.block(stream);
  }

  bool passed() const { return event_.query(); }
  void synchronize() const { event_.synchronize(); }

 private:
  c10::Device device_;
  c10::Event event_;
};

}  // namespace memkit
