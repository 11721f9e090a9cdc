#include "torch/pool/scope.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <Python.h>

#include <span>
#include <unordered_set>

#include "torch/current_stream.h"
#include "torch/dry_run/interceptor.h"
#include "torch/meter/meter.h"
#include "torch/ops/facts.h"
#include "torch/pool/account.h"
#include "torch/pool/lock.h"
#include "torch/pool/process.h"

namespace memkit::pool {
namespace {

thread_local Scope* innermost_scope = nullptr;
thread_local const RunningOperator* running = nullptr;

// A copy to another device belongs to the process's account there, if it has one.
at::Tensor as_cell(Account& account, at::Tensor result) {
  const bool is_elsewhere = result.defined() && result.device() != account.device();
  const auto other = is_elsewhere ? process_account(result.device()) : nullptr;
  return (other ? *other : account).make_cell_of_result(std::move(result));
}

}  // namespace

void run_charged(Account& account, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                 c10::function_ref<void()> kernel) {
  if (ops::facts_of(op).multiplies_matrices) take_library_workspace(account.device(), account.mover().is_dry());
  kernel();
  Lock lock;
  for (auto& result : std::span(stack).last(op.schema().returns().size())) {
    if (result.isTensor()) result = as_cell(account, std::move(result).toTensor());
    if (!result.isTensorList()) continue;
    auto list = result.toTensorList();
    for (size_t item = 0; item < list.size(); ++item) list.set(item, as_cell(account, list.extract(item)));
  }
  account.note_immovable_blocks();
  account.audit();
}

Scope::Scope(std::shared_ptr<Account> account)
    : account_(std::move(account)),
      outer_(std::exchange(innermost_scope, this)),
      leaving_out_depth_(meter::Meter::leaving_out_depth()) {}

Scope::~Scope() { innermost_scope = outer_; }

std::shared_ptr<Account> Scope::current() { return innermost_scope ? innermost_scope->account_ : nullptr; }

bool Scope::is_open_on(c10::Device device) { return innermost_scope && innermost_scope->account_->device() == device; }

bool Scope::is_charging(const Account& account) {
  if (!is_open_on(account.device()))
    return account.options().covers_process && meter::Meter::leaving_out_depth() == 0 &&
           account.mover().is_dry() == dry_run::intercepts_this_thread();
  return innermost_scope->account_.get() == &account && innermost_scope->counts_latest_block_ &&
         !innermost_scope->is_suspended();
}

bool Scope::is_suspended() const { return meter::Meter::leaving_out_depth() > leaving_out_depth_; }

meter::Loan Scope::reserve(c10::Device device, size_t nbytes) {
  counts_latest_block_ = true;
  // The recipes' lock comes after the pool's, so the room for a recipe's bytes is reserved ahead.
  if (device != account_->device() || is_suspended() || lazy::RecipeLock::held_by_this_thread()) return {};
  Lock lock;
  auto loan = account_->overflow().lend_block(nbytes);
  if (!loan) counts_latest_block_ = account_->reserve_block(nbytes);
  return loan;
}

void Scope::wrap(const ops::Intercepted& call) {
  const auto keys = call.keys.remove(ops::kTapeKey).remove(c10::DispatchKey::Python);
  if (!ops::is_ordinary(keys) || ops::facts_of(call.op).is_view) return call.run();
  const bool has_lease = RunningOperator::has_lease_for(call.op),
             is_under_mode = call.keys.has(c10::DispatchKey::Python);
  run_charged(*account_, call.op, call.stack, [&] {
    RunningOperator running_it(call.op, has_lease, is_under_mode);
    // What a kernel of torch's calls in turn needs no leases of its own, and is quicker for not being intercepted.
    std::optional<c10::impl::ExcludeDispatchKeyGuard> plain;
    const bool is_torchs = lazy::kind_of(call.op) != lazy::Kind::kReal;
    if (has_lease && is_torchs && !is_under_mode && !ops::Substitute::is_waiting()) plain.emplace(ops::kTensorKey);
    call.run();
  });
}

RunningOperator::RunningOperator(const c10::OperatorHandle& op, bool has_lease, bool is_under_dispatch_mode)
    : op_(op),
      has_lease_(has_lease),
      is_under_dispatch_mode_(is_under_dispatch_mode),
      outer_(std::exchange(running, this)) {}

RunningOperator::~RunningOperator() { running = outer_; }

std::string RunningOperator::name() { return running ? running->op_.operator_name().name : ""; }

bool RunningOperator::may_multiply_matrices() {
  for (const auto* each = running; each; each = each->outer_)
    if (ops::facts_of(each->op_).multiplies_matrices) return true;
  return !running;
}

bool RunningOperator::has_lease_for(const c10::OperatorHandle& op) {
  return running && running->has_lease_ && running->op_ == op;
}

bool RunningOperator::may_keep(const lazy::Asker& asker) {
  if (!running || !PyGILState_Check()) return false;
  return running->is_under_dispatch_mode_ ||
         (asker.serial >= running->first_new_tensor_ && lazy::kind_of(running->op_) == lazy::Kind::kReal);
}

void take_library_workspace(c10::Device device, bool is_dry) {
  if (device.is_cpu()) return;
  thread_local std::unordered_set<c10::Stream> served;
  // Each dry run starts without a workspace.
  if (!is_dry && !served.insert(current_stream(device)).second) return;
  ops::BareKernels bare;
  meter::Meter::leave_out(device, [&] {
    const auto matrix = at::zeros({16, 16}, at::TensorOptions(c10::kFloat).device(device));
    at::addmm(matrix.select(0, 0), at::mm(matrix, matrix), matrix);  // With a bias it goes through cuBLASLt.
  });
}

}  // namespace memkit::pool
