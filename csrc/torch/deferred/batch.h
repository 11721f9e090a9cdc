// An optimizer makes many passes over its tensors, and each would move them all. So pointwise operators on state are
// put off. Those that share a cell form a batch, which runs when one of its cells is next needed: in the next forward
// pass, as a rule. Each cell then moves once, and one that has died by then, such as a clipped gradient or a temporary,
// is never written back. All of this needs a `pool::Lock`.
#pragma once

#include <deque>

#include "core/forks.h"
#include "torch/ops/captured_call.h"
#include "torch/pool/account.h"
#include "torch/pool/source.h"
#include "torch/split/loops.h"

namespace memkit::deferred {

using pool::CellPtr;
using split::Tails;

class Batch final : public pool::Source {
 public:
  struct Operand {
    std::optional<ops::Position> position;  // None for the result.
    CellPtr cell;
    at::Tensor plain;  // A flat tensor, in the place of a cell. With one of these, the batch runs at once.
    c10::ScalarType dtype;
    bool reads, writes;
  };
  struct Step {
    ops::CapturedCall call;
    std::vector<Operand> operands;

    // Runs it on the flat tensors that `tensor_of` gives, and returns its result, if it makes one.
    at::Tensor run(c10::function_ref<at::Tensor(const Operand&)> tensor_of) const;
  };

  Batch(std::shared_ptr<pool::Account> account, int64_t numel, Tails tails);

  void run() override;
  void notice_death() override;
  bool needs_tiles() const override;

  const std::shared_ptr<pool::Account> account;
  const int64_t numel;
  const int threads;
  const c10::Stream stream;
  const uint64_t process = forks::process();
  Tails tails;
  std::deque<Step> steps;
  std::vector<CellPtr> cells;

 private:
  void run_whole();
  void run_in_tiles();
  void end();
};

// The batch that the cell waits for, or null.
inline std::shared_ptr<Batch> batch_of(const pool::Cell& cell) { return std::static_pointer_cast<Batch>(cell.source); }

}  // namespace memkit::deferred
