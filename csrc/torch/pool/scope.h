// Charging a thread's work to an account.
//
// A scope is open during each call of a fitted model, and during each operator on one of its cells. That is how the
// budget spreads: the results of such an operator are cells too, so the operators that read them open scopes in turn.
#pragma once

#include "torch/meter/host_watch.h"
#include "torch/ops/below_autograd.h"
#include "torch/pool/cell.h"

namespace memkit::pool {

// While it lives, the account makes room before each block that this thread allocates on its device, and counts the
// block. Each result of an operator that passes the interceptor below autograd becomes one of the account's cells.
class Scope final : meter::Payer, ops::KernelWrapper {
 public:
  explicit Scope(std::shared_ptr<Account> account);
  ~Scope();

  // The account of this thread's innermost scope, or null.
  static std::shared_ptr<Account> current();
  static bool is_open_on(c10::Device device);
  // Whether the block that this thread is allocating now is to be counted by `account`. It takes no lock.
  static bool is_charging(const Account& account);

 private:
  meter::Loan reserve(c10::Device device, size_t nbytes) override;
  bool is_suspended() const;
  void wrap(const ops::Intercepted& call) override;

  const std::shared_ptr<Account> account_;
  Scope* const outer_;
  const int leaving_out_depth_;  // What is left out of the meters within the scope is not charged either.
  bool counts_latest_block_ = true;
};

// Calls `kernel`, which runs `op` on `stack` under a scope of the account, and makes cells of its results.
void run_charged(Account& account, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                 c10::function_ref<void()> kernel);

// While it lives, this thread is running `op`. That names the operator in a shortfall.
class RunningOperator {
 public:
  RunningOperator(const c10::OperatorHandle& op, bool has_lease, bool is_under_dispatch_mode);
  RunningOperator(const RunningOperator&) = delete;
  ~RunningOperator();

  static std::string name();
  // Also if no operator is known to run, as when planning calls autograd's nodes on plain tensors.
  static bool may_multiply_matrices();
  // Whether all cells among the operands of `op` are leased.
  static bool has_lease_for(const c10::OperatorHandle& op);
  // Whether the address that is asked for may be used after the operator. A dispatch mode's Python code may keep any.
  // That of another library's operator may keep one of an alias that it has made, as an array does.
  static bool may_keep(const lazy::Asker& asker);

 private:
  const c10::OperatorHandle& op_;
  const bool has_lease_, is_under_dispatch_mode_;
  const uint64_t first_new_tensor_ = lazy::next_tensor_serial();
  const RunningOperator* const outer_;
};

// cuBLAS takes a workspace for each thread and stream, once, and may keep it. That belongs to no budget, so it is taken
// ahead of the first product, off the meters.
void take_library_workspace(c10::Device device, bool is_dry);

}  // namespace memkit::pool
