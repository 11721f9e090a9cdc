// An optimizer makes many passes over its tensors, and each would move them all. So would a chain of operators that are
// too large for the budget. Such pointwise operators are put off, as steps of the deferred graph. Those that share a
// cell form a batch, which runs when one of its cells is next needed: for state, in the next forward pass as a rule.
// Each cell then moves once, and one that has died by then, such as a clipped gradient or a temporary, is never written
// back. All of this needs a `pool::Lock`.
#pragma once

#include "core/forks.h"
#include "torch/lazy/evaluate.h"
#include "torch/pool/account.h"
#include "torch/pool/source.h"
#include "torch/split/loops.h"

namespace memkit::deferred {

using pool::CellPtr;
using split::Tails;

class Batch final : public pool::Source, public std::enable_shared_from_this<Batch> {
 public:
  // All values of one tensor lie in the same memory, each over the one before.
  struct Place final : lazy::Keeper {
    lazy::Window window(Range) override { return memory; }

    lazy::Window memory;  // A cell has that only while the batch runs.
  };
  struct Member {
    CellPtr cell;  // Null for a plain tensor. With one of those, the batch must run at once.
    std::shared_ptr<Place> place;
    lazy::ValuePtr latest, before_latest{};
  };

  Batch(std::shared_ptr<pool::Account> account, int64_t numel, Tails tails);

  // Takes over all of the other batch.
  void absorb(Batch& other);
  // The cell joins the batch if it is new to it. It must be in no other.
  Member& member_for(const CellPtr& cell);
  Member& add_plain(const at::Tensor& tensor);

  void run() override;
  // For a step with a plain tensor, which may change once the operator has returned.
  void run_or_forget_the_last_step();
  void notice_death() override;
  bool needs_tiles() const override;

  const std::shared_ptr<pool::Account> account;
  const int64_t numel;
  const int threads;
  const c10::Stream stream;
  const uint64_t process = forks::process();
  Tails tails;
  std::vector<lazy::ValuePtr> steps;
  std::vector<Member> members;
  int64_t temporary_itemsize = 0;  // The most that a step's kernel allocates for each element.

 private:
  struct Access {
    const Member& member;
    bool reads, writes;
  };

  Member& add_member(CellPtr cell, size_t nbytes);
  lazy::Evaluation evaluation_of(Interval elements) const;
  std::vector<Access> cells_used_by(const lazy::Evaluation& evaluation) const;
  void run_whole();
  void run_in_tiles();
  void end();
};

// The batch that the cell waits for, or null.
inline std::shared_ptr<Batch> batch_of(const pool::Cell& cell) { return std::static_pointer_cast<Batch>(cell.source); }

}  // namespace memkit::deferred
