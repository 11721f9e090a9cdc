// A copy that has been started: on a stream, on a background thread, or first on the one and then on the other.
#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <vector>

#include "torch/event.h"

namespace memkit::tiers {

// A handle. The default one has finished.
class Transfer {
 public:
  // The host's part of a copy. It returns what it has queued on a stream, if anything.
  using Job = std::function<Transfer()>;

  // Each has a thread, so that reads and writes go on together.
  enum Lane { kReading, kWriting };

  Transfer() = default;
  // All that is queued on `stream` now. On the CPU, that has finished.
  static Transfer end_of(c10::Stream stream);
  // Runs the job on the lane's thread, after those that the lane was given before.
  // A job that touches no device may instead be run by a thread that has to wait for it, if it has not begun by then.
  static Transfer in_background(Lane lane, Job job, bool is_host_only);
  // Before Python finalizes. A job that dropped a tensor then would wait for the GIL, and that aborts the process.
  static void wait_for_queued_jobs();

  // These wait for the host's part, and raise its error.

  // Makes the stream wait for the rest, and lets the host go on. The CPU's own stream is the host.
  void order_before(c10::Stream stream) const;
  void wait() const;

  // These raise nothing. A copy that has failed uses no memory any more.

  bool has_host_finished() const;
  void wait_for_host() const;
  void order_before_unless_failed(c10::Stream stream) const;

  explicit operator bool() const { return event_ || task_; }

 private:
  struct Task;

  const Event* event() const;

  std::shared_ptr<const Event> event_;
  std::shared_ptr<Task> task_;
};

using Transfers = std::vector<Transfer>;

}  // namespace memkit::tiers
