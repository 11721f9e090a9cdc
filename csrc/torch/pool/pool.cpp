#include "torch/pool/pool.h"

#include <ATen/Parallel.h>

#include <unordered_set>

#include "core/sizes.h"
#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/ops/facts.h"
#include "torch/pool/account.h"
#include "torch/pool/addresses.h"
#include "torch/pool/collectives.h"
#include "torch/pool/lease.h"
#include "torch/pool/lock.h"
#include "torch/pool/scope.h"
#include "torch/writes/watch.h"

namespace memkit::pool {
namespace {

// An account that owns no results has only weights, and its user is told of an operator that they do not fit.
void check_that_operands_fit(const lazy::Call& call, const Account& account, const Lease::Items& items) {
  std::unordered_set<const Cell*> cells;
  int64_t bytes = 0;
  for (const auto& [cell, writes, used_bytes] : items)
    if (cell->account.get() == &account && !cell->has_address_out() && cells.insert(cell.get()).second)
      bytes += cell->size;
  const auto& name = call.op.operator_name();
  const bool is_optimizers = name.name.starts_with("aten::_fused_") || name.name.starts_with("aten::_foreach_");
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= account.limit(), "one operator needs ", cells.size(),
                   " offloaded tensors at once, and they exceed the budget of ", readable_size(account.limit()),
                   ". The smallest budget that works for it is ", bytes, " bytes (", readable_size(bytes), "). It is ",
                   name,
                   is_optimizers ? ", of a fused or foreach optimizer. Pass fused=False and foreach=False." : ".");
}

// The cell of an operand, unless its budget has ended: then the operand becomes a plain tensor here.
CellPtr live_cell_of(const at::Tensor& tensor) {
  auto cell = cell_of(tensor);
  if (!cell || !cell->account) return nullptr;
  if (!cell->account->is_closed() || cell->leases > 0) return cell;
  cell->account->let_go(cell);
  lazy::update_key(tensor);
  return nullptr;
}

// `record_stream` does nothing for memory that the storage does not own, so the cell has to know of the stream.
void note_recorded_stream(const lazy::Call& call) {
  if (call.op.operator_name().name != "aten::record_stream") return;
  if (const auto cell = cell_of(call.operands[0].tensor); cell && cell->place == Cell::Place::kResident)
    cell->account->mover().use(cell->buffer, call.arguments()[1].toStream());
}

}  // namespace

std::shared_ptr<Account> owner_of_results(c10::ArrayRef<at::Tensor> operands) {
  Lock lock;
  const auto current = Scope::current();
  std::shared_ptr<Account> of_process;
  for (const auto& operand : operands) {
    const auto cell = cell_of(operand);
    if (!cell || !cell->account || !cell->account->options().owns_results || cell->account->is_closed()) continue;
    if (current && current->device() == cell->account->device() && !current->options().covers_process) return current;
    if (!cell->account->options().covers_process) return cell->account;
    if (!of_process) of_process = cell->account;
  }
  return of_process;
}

const std::shared_ptr<Pool>& Pool::of(c10::Device device) {
  static auto& pools = *new std::unordered_map<c10::Device, std::shared_ptr<Pool>>;  // Under the pool's lock.
  auto& pool = pools[device];
  if (!pool) pool = std::make_shared<Pool>();
  return pool;
}

// The lock is not held while the kernel runs, so threads can run operators at the same time.
void Pool::run(const lazy::Call& call, c10::function_ref<void()> body) {
  RunningOperator running(call.op, /*has_lease=*/true, call.is_under_dispatch_mode());
  std::optional<Lock> lock(std::in_place);
  end_addresses_of_finished_nodes();
  end_leases_of_finished_collectives();
  const bool reads_bytes = !ops::facts_of(call.op).reads_only_shapes;
  Lease::Items items;
  c10::SmallVector<std::shared_ptr<Account>, 2> accounts;
  c10::SmallVector<at::Tensor, 4> managed;
  size_t recipe_bytes = 0;
  for (const auto& operand : call.operands) {
    if (operand.has_recipe()) recipe_bytes += lazy::storage_of(operand.tensor).nbytes();
    if (operand.is_managed()) managed.push_back(operand.tensor);
    if (!reads_bytes || !operand.is_managed() || lazy::LazyStorage::of(operand.tensor)->provider().get() != this)
      continue;
    const auto cell = live_cell_of(operand.tensor);
    if (!cell) continue;
    if (operand.written && !ops::InterceptGuard::announces_writes()) writes::announce(lazy::storage_of(operand.tensor));
    items.push_back({cell, operand.written, operand.tensor.nbytes()});
    if (!std::ranges::count(accounts, cell->account)) accounts.push_back(cell->account);
  }
  for (const auto& account : accounts)
    if (!account->options().owns_results && call.kind != lazy::Kind::kReal)
      check_that_operands_fit(call, *account, items);

  const Lease lease(items, lock);
  note_recorded_stream(call);
  for (const auto& account : accounts) account->prefetch();
  std::optional<Scope> scope;
  if (auto owner = owner_of_results(managed)) {
    if (recipe_bytes > 0) owner->reserve(recipe_bytes);
    // A scope that is open already may be suspended, for work that is outside the budget.
    if (owner != Scope::current() && meter::Meter::leaving_out_depth() == 0) scope.emplace(std::move(owner));
  }
  managed.clear();
  lock.reset();
  body();
}

bool Pool::takes_over(const lazy::Call& call) {
  std::shared_ptr<Account> account;
  std::function<void()> run_in_tiles;
  {
    Lock lock;
    for (const auto& operand : call.operands)
      if (const auto cell = cell_of(operand.tensor); cell && cell->account && !account) account = cell->account;
    if (!account || account->is_closed()) return false;
    // A graph must get each kernel as it is.
    if (!account->is_capturing()) {
      if (account->options().take_over(*account, call)) return true;
      run_in_tiles = account->options().plan_tiles(*account, call);
    }
  }
  if (run_in_tiles) return run_in_tiles(), true;
  if (call.kind != lazy::Kind::kFactory && call.kind != lazy::Kind::kComposite) return false;
  if (call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    // Such an operator only calls others. Where it looks at an address itself, it is done with that when it returns.
    AddressScope addresses(AddressScope::kAnyUse);
    call.pass_on();
    return true;
  }
  // Operators such as `clone` allocate through a factory, which has no operand that says whose its result is.
  if (!account->options().owns_results) return false;
  call.with_offloaded_operands([&] { call.run(); });
  return true;
}

void Pool::give_address(lazy::LazyStorage& storage, lazy::Asker asker) {
  const auto cell = std::static_pointer_cast<Cell>(storage.contents());
  if (cell->leases > 0 && storage.has_bytes() && !asker.outlives_operator) {
    // As a rule it is the kernel that asks, or one of its workers.
    if (at::in_parallel_region() || (Lease::is_held_by_this_thread(*cell) && !RunningOperator::may_keep(asker))) return;
  }
  if (!asker.outlives_operator && is_asked_by_collective(*cell)) return;
  Lock lock;
  if (!cell->account) return;
  if (cell->account->is_closed()) return cell->account->let_go(cell);
  lease_address(cell, asker);
}

void Pool::make_real(lazy::LazyStorage& storage) {
  const auto cell = std::static_pointer_cast<Cell>(storage.contents());
  if (cell->leases > 0 && storage.has_bytes() && (at::in_parallel_region() || Lease::is_held_by_this_thread(*cell)))
    return;
  Lock lock;
  if (cell->account) cell->account->let_go(cell);
}

bool Pool::lends_to_any_tensor(lazy::LazyStorage& storage) const {
  Lock lock;
  const auto& account = static_cast<Cell&>(*storage.contents()).account;
  return account && account->options().covers_process;
}

void Pool::forget(lazy::LazyStorage& storage) noexcept {
  if (storage.contents()) report_death(std::static_pointer_cast<Cell>(storage.contents()));
}

void count_tape_holds(const c10::Storage& storage, int change) {
  const auto cell = cell_of(storage);
  if (!cell) return;
  Lock lock;
  // The tape may have had the storage since before it was a cell.
  cell->tape_holds = std::max(cell->tape_holds + change, 0);
  if (cell->queue && !cell->is_state()) cell->account->adviser().add(cell);
}

}  // namespace memkit::pool
