// One forward and backward pass: hands autograd its saved tensors, and carries out a schedule on the way.
#pragma once

#include "torch/tape/recorder.h"

namespace memkit::tape {

// The backward pass as a series of stops, one for each autograd node that has slots.
struct Schedule {
  enum Verb { kRun, kOffload, kFetch };
  struct Action {
    Verb verb;
    int subject;  // An operator to run, or a value to move.
    std::vector<int> drops;
  };
  struct Stop {
    std::vector<Action> actions;
    std::vector<int> slots, drops;
  };

  std::vector<int> kept;
  std::vector<Stop> stops;
};

// What the meter read at a stop.
struct Reading {
  int stop;
  int64_t peak_before;  // Since the stop before.
  int64_t own_peak;     // During its actions.
};

struct Readings {
  std::vector<Reading> rows;
};

class Pass : public std::enable_shared_from_this<Pass> {
 public:
  Pass(c10::Device device, int64_t budget, std::vector<std::shared_ptr<ForwardPlan>> plans, bool is_example,
       pieces::Heads heads, std::shared_ptr<pool::Account> account);

  // Equal for passes that run the same operators on the same values, and with `sizes` only if those are the same too.
  size_t signature(bool sizes) const;
  // All that a plan's memory grows with: each buffer's bytes, and each operator's elements.
  std::vector<int64_t> sizes() const;
  // The values that a schedule can start from: those in memory, and those that are offloaded.
  std::vector<int> resident_values() const;
  std::vector<int> offloaded_values() const;
  std::vector<int> buffers_held_by_program();
  // Moves logits that are held whole off the device, if their gradients can be split. Returns the smallest's bytes.
  std::optional<int64_t> move_logits_out();
  // Drops all that the schedule does not start from.
  std::shared_ptr<Readings> follow(std::shared_ptr<const Schedule> schedule);
  // Lets autograd's nodes be called before the backward pass, to measure them. These slots give zeros if need be,
  // and share `zeros` where they fit in it: the program still holds its outputs, so there is less room than later.
  // Returns the bytes of the others.
  size_t stand_in_for(const std::vector<int>& slots, const std::optional<at::Tensor>& zeros);
  void close();

  Tape tape;
  std::optional<Recorder> recorder;
  std::function<void(bool keeps_graph)> on_backward;

 private:
  friend class Saved;

  // Calls `on_backward` once for each backward pass. That takes the driver's lock, so `locks::residency` must be free.
  void notice_backward();
  c10::Storage unpack(int slot);
  bool will_read(int value) const;
  void finish(int slot);
  void advance_to(int stop);
  void leave_stop();
  void perform(const Schedule::Action& action);

  std::shared_ptr<const Schedule> schedule_;
  std::shared_ptr<Readings> readings_;
  std::vector<int> stop_of_slot_;
  std::vector<bool> finished_;  // For each slot.
  int stop_ = 0;                // The first that has not been left.
  bool arrived_ = false;        // Whether its actions are done.
  std::recursive_mutex noticing_;
  int graph_task_ = -1;
  bool keeps_graph_ = false;
  std::unordered_map<int, int> last_stop_to_read_;   // By value.
  std::unordered_map<int, c10::Storage> stand_ins_;  // By buffer.
};

// What autograd keeps in place of a tensor.
class Saved {
 public:
  Saved(std::shared_ptr<Pass> pass, const at::Tensor& tensor);
  Saved(const Saved&) = delete;
  ~Saved();
  at::Tensor unpack();

 private:
  std::shared_ptr<Pass> pass_;
  int slot_ = -1;
  at::Tensor kept_;                      // If it has no slot.
  std::shared_ptr<SavedObject> object_;  // Beside a slot.
  std::optional<Shape> shape_;
  c10::VariableVersion counter_;
  uint32_t version_;
};

}  // namespace memkit::tape
