// The pool of a device: all storages whose bytes can leave it, and the budgets that they count against.
//
// A plan can make a budget fast, but only for the work that it has seen. The pool makes the budget hold for any work.
//
//   cell.h       a storage's contents, which all its aliases share
//   account.h    one budget: its limit, its count, and `reserve`, which evicts until an allocation fits
//   scope.h      which account a thread's allocations and results go to
//   process.h    the account that has all other tensors of the process
//   lease.h      an operator's claim on the addresses of its cells
//   addresses.h  the claims of arrays, saves and foreign kernels
//   foreign.h    leases for other libraries' kernels, and in collectives.h for those of `torch.distributed`
//   exposure.h   the memory that those are given
//   overflow.h   operators that do not fit even with all else evicted
//   adviser.h    which cell to evict, and which to fetch
//   source.h     work that a cell's value waits for
//
// The tiers, where evicted bytes wait, are in `torch/tiers`. This class is what lazy tensors see of all that.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

class Pool final : public lazy::Provider {
 public:
  static const std::shared_ptr<Pool>& of(c10::Device device);

  void run(const lazy::Call& call, c10::function_ref<void()> body) override;
  bool takes_over(const lazy::Call& call) override;
  void give_address(lazy::LazyStorage& storage, lazy::Asker asker) override;
  void make_real(lazy::LazyStorage& storage) override;
  bool lends_to_any_tensor(lazy::LazyStorage& storage) const override;
  void forget(lazy::LazyStorage& storage) noexcept override;
  bool offloads() const override { return true; }
};

// The account that what is computed from the tensors belongs to: that of the model that is being called, or else the
// first tensor's. Any model's comes before the process's. It takes the pool's lock itself.
std::shared_ptr<Account> owner_of_results(c10::ArrayRef<at::Tensor> operands);

// A tape has taken a reference to the storage, or with a negative `change` has dropped one.
void count_tape_holds(const c10::Storage& storage, int change);

}  // namespace memkit::pool
