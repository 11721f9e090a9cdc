// Writes a tape while the forward pass runs.
#pragma once

#include "torch/lazy/tensor.h"
#include "torch/modes.h"
#include "torch/ops/facts.h"
#include "torch/pool/scope.h"
#include "torch/tape/forward_policy.h"

namespace memkit::tape {

// State such as running statistics is copied so that its readers can run again. Larger state is not worth it.
inline constexpr size_t kLargestCopiedState = 1 << 20;

class Recorder final : ops::Interceptor {
 public:
  // An example pass keeps nothing, and `undo` puts back the tensors and generators that it changed.
  Recorder(Tape& tape, std::vector<std::shared_ptr<ForwardPlan>> plans, bool is_example, pieces::Heads heads);
  Recorder(const Recorder&) = delete;

  // The buffer of a tensor that autograd saves, if it is ours, and otherwise -1.
  int save(const at::Tensor& tensor);
  // For a backward pass inside the forward one.
  c10::Storage unpack_in_forward(int buffer);
  // Ends the recording. The policy goes on until the recorder dies.
  void stop();
  bool stopped() const { return !intercepting_; }
  void undo();
  // Live memory that is in none of the tape's buffers.
  int64_t unexplained() const;

  ForwardPolicy policy;

 private:
  void intercept(const ops::Intercepted& call) override;
  bool announces_writes() const override { return true; }
  void warm_up(const ops::Intercepted& call, const ops::Facts& facts, size_t shapes);
  bool draw_as_bits(const ops::Intercepted& call);
  static bool has_foreign_hooks();
  pieces::Room room() const;
  int64_t state_bytes_of(const Op& op) const;
  void catch_up();
  void notice_emptied();
  int see(const at::Tensor& tensor, bool in_function);
  void overwritten_unseen(int buffer);
  void notice_write(int buffer);
  bool may_read(const Value& value, bool in_function) const;
  void preserve(int value);
  void note_generator(Call& call, const ops::Facts& facts);
  void note_write(int buffer, const at::Tensor& tensor, bool repeatable);
  void note_result(Op& op, const ops::Facts& facts, const at::Tensor& result);
  void distrust(Buffer& buffer, bool in_function);
  void guard(Operand& operand, bool will_run_again);

  Tape& tape_;
  const bool is_example_;
  const pieces::Heads heads_;
  const int graph_task_;
  std::optional<pool::Scope> charged_;
  std::optional<ops::InterceptGuard> intercepting_;
  std::optional<ModesGuard> eager_;
  writes::Pause while_planning_;
  std::vector<int> live_;           // Our buffers that the program holds.
  std::vector<int> just_written_;   // Autograd counts a write after the kernel has returned.
  std::vector<int> fixed_sources_;  // Values.
  int64_t working_set_ = 0;         // The most that the program itself has held at an operator.
  size_t copied_inputs_ = 0;        // Bytes.
  bool emptied_ = false, seeded_rnn_dropout_ = false;
  std::vector<std::function<void()>> undo_;
  writes::Backup backup_;
};

}  // namespace memkit::tape
