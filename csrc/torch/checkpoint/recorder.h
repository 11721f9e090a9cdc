// Writes a tape while the forward pass runs.
#pragma once

#include "torch/checkpoint/keeper.h"
#include "torch/checkpoint/traits.h"
#include "torch/modes.h"

namespace memkit::checkpoint {

class Recorder {
 public:
  // A trial keeps nothing, and `undo` puts back the tensors and generators that it changed.
  Recorder(Tape& tape, std::vector<std::shared_ptr<Guide>> guides, bool trial);
  Recorder(const Recorder&) = delete;
  ~Recorder();
  static bool is_recording();

  void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);
  // The buffer of a tensor that autograd saves, if it is ours, and otherwise -1.
  int save(const at::Tensor& tensor);
  // For a backward pass inside the forward one.
  c10::Storage lend(int buffer);
  // Ends the recording. The keeper goes on until the recorder dies.
  void stop();
  bool stopped() const { return !key_; }
  void undo();
  // Live memory that is in none of the tape's buffers.
  int64_t unexplained() const;

  Keeper keeper;

 private:
  void catch_up();
  void notice_emptied();
  int see(const at::Tensor& tensor, bool in_function);
  void overwritten_unseen(int buffer);
  bool may_read(const Value& value, bool in_function) const;
  void preserve(int value);
  void note_generator(Op& op, const Traits& traits);
  void note_write(Op& op, int buffer, const at::Tensor& tensor, bool repeatable);
  void note_result(Op& op, const Traits& traits, const at::Tensor& result);
  void seal(Value& value, bool in_function);

  Tape& tape_;
  const bool trial_;
  const int graph_task_;
  std::optional<c10::impl::IncludeDispatchKeyGuard> key_;
  std::optional<ModesGuard> eager_;
  std::vector<int> live_;           // Our buffers that the program holds.
  std::vector<int> just_written_;   // Autograd counts a write after the kernel has returned.
  std::vector<int> fixed_sources_;  // Values.
  bool emptied_ = false;
  std::vector<std::function<void()>> undo_;
};

}  // namespace memkit::checkpoint
