#include "torch/pool/process.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/file_pages.h"
#include "core/forks.h"
#include "torch/dry_run/interceptor.h"
#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/modes.h"
#include "torch/ops/before_kernels.h"
#include "torch/ops/facts.h"
#include "torch/pool/account.h"
#include "torch/pool/lock.h"
#include "torch/pool/scope.h"

namespace memkit::pool {
namespace {

constexpr size_t kSmallestShed = 1 << 20;

// Under `locks::watchers`.
struct Coverage {
  std::unordered_map<c10::Device, std::shared_ptr<Account>> accounts;  // Null for a device that has no budget.
  std::shared_ptr<const AccountFinder> find;
  uint64_t process = 0;
}& coverage = *new Coverage;
std::atomic<bool> is_covering = false;

std::shared_ptr<Account> find_account(c10::Device device) {
  std::shared_ptr<const AccountFinder> find;
  if (std::lock_guard lock(locks::watchers); !coverage.accounts.contains(device)) find = coverage.find;
  if (find && coverage.process == forks::process()) {
    ops::IsInsideKernel not_the_programs(true);
    auto account = (*find)(device);
    if (std::lock_guard lock(locks::watchers); coverage.find == find) coverage.accounts.try_emplace(device, account);
  }
  return process_account(device);
}

// A kernel's workers must not wait for the pool, whose lock their caller may hold. The rest is our own work.
bool is_the_programs_work() {
  return meter::Meter::leaving_out_depth() == 0 && !at::in_parallel_region() && !Lock::is_held_by_this_thread() &&
         !lazy::RecipeLock::held_by_this_thread();
}

// Those that the call reads whole, and whose memory torch has not allocated.
std::vector<at::Tensor> large_foreign_operands(const ops::KernelCall& call) {
  std::vector<at::Tensor> found;
  if (call.op.schema().is_mutable() && call.op.operator_name().name != "aten::copy_") return found;
  ops::for_each_tensor(ops::arguments_of(call.op, call.stack), [&](const at::Tensor& tensor, ops::Position) {
    if (ops::is_ordinary(tensor.key_set()) && tensor.nbytes() >= kSmallestShed && lazy::has_foreign_memory(tensor) &&
        tensor.is_non_overlapping_and_dense())
      found.push_back(tensor);
  });
  return found;
}

void charge_operator(const ops::KernelCall& call) {
  if (ops::IsInsideKernel::active || !is_the_programs_work() || ops::facts_of(call.op).is_view ||
      ops::only_calls_others(call.op))
    return call.run();
  auto device = call.device();
  // Tensors of the pinned role must stay pinned.
  if (!device || !(device->is_cuda() || (device->is_cpu() && !current_modes.host_allocator))) return call.run();
  if (device->is_cpu()) {
    device = c10::kCPU;
  } else if (!device->has_index()) {
    device = c10::impl::VirtualGuardImpl(device->type()).getDevice();
  }
  auto account = Scope::current();
  std::optional<Scope> scope;
  if (!account || account->device() != *device) {
    if (!(account = find_account(*device))) return call.run();
    scope.emplace(account);
  }
  ops::IsInsideKernel inside(true);
  const auto mapped = account->has_run_short() ? large_foreign_operands(call) : std::vector<at::Tensor>();
  const bool has_lease = RunningOperator::has_lease_for(call.op);
  run_charged(*account, call.op, call.stack, [&] {
    RunningOperator running(call.op, has_lease, /*is_under_dispatch_mode=*/false);
    call.run();
  });
  for (const auto& tensor : mapped) shed_file_pages(tensor.const_data_ptr(), tensor.nbytes());
}

meter::Loan make_room_outside_operators(c10::Device device, size_t nbytes) {
  // The threads that copy bytes run no Python, and the pool waits for them.
  if (Scope::is_open_on(device) || !is_the_programs_work() || !PyGILState_GetThisThreadState()) return {};
  const auto account = process_account(device);
  if (!account) return {};
  Lock lock;
  auto loan = account->overflow().lend_block(nbytes);
  if (!loan) account->reserve_block(nbytes);
  return loan;
}

}  // namespace

void cover_process(const std::vector<std::shared_ptr<Account>>& known, AccountFinder find) {
  ops::set_gate(ops::Gatekeeper::kPool, find ? &charge_operator : nullptr);
  meter::Payer::tell_of_all_threads(find ? &make_room_outside_operators : nullptr);
  is_covering = bool(find);
  Coverage other{{}, find ? std::make_shared<AccountFinder>(std::move(find)) : nullptr, forks::process()};
  for (const auto& account : known) other.accounts[account->device()] = account;
  // The earlier accounts must die outside the lock.
  std::lock_guard lock(locks::watchers);
  std::swap(coverage, other);
}

std::shared_ptr<Account> process_account(c10::Device device) {
  if (!is_covering) return nullptr;
  std::lock_guard lock(locks::watchers);
  const auto found = coverage.accounts.find(device);
  if (found == coverage.accounts.end() || !found->second || coverage.process != forks::process()) return nullptr;
  return found->second->mover().is_dry() == dry_run::intercepts_this_thread() ? found->second : nullptr;
}

}  // namespace memkit::pool
