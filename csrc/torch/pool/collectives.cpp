#include "torch/pool/collectives.h"

#include <Python.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "core/forks.h"
#include "torch/locks.h"
#include "torch/pool/account.h"
#include "torch/pool/addresses.h"
#include "torch/pool/lock.h"

namespace memkit::pool {
namespace {

constexpr std::chrono::microseconds kLongestWait(1'000'000), kBetweenLooks(100);

using IsStarting = ThreadFlag<struct IsStartingName>;

class Operand {
 public:
  explicit Operand(CellPtr cell) : cell_(std::move(cell)), lease_(lease_address_until_released(cell_)) {
    ++cell_->collectives;
  }
  Operand(const Operand&) = delete;
  ~Operand() { --cell_->collectives; }

  const CellPtr& cell() const { return cell_; }

 private:
  const CellPtr cell_;
  const std::shared_ptr<void> lease_;
};

struct Collective {
  std::list<Operand> operands;
  bool is_on_cpu = true, is_overdue = false;
  c10::intrusive_ptr<c10d::Work> work;
  uint64_t process = forks::process();
};

auto& unfinished = *new std::list<Collective>;  // Under the pool's lock.

// It needs only the class's virtual methods, so this builds against a torch without `torch.distributed` too.
c10::intrusive_ptr<c10d::Work> work_among(c10::ArrayRef<c10::IValue> results) {
  for (const auto& result : results) {
    if (!result.isObject() || result.toObjectRef().name() != "__torch__.torch.classes.c10d.Work") continue;
    return c10::static_intrusive_pointer_cast<c10d::Work>(result.toObjectRef().getSlot(0).toCapsule());
  }
  return {};
}

// NCCL's work claims to have finished while it is only collected for a group. Torch collects these three in Python, so
// they come here only when they start.
bool is_never_grouped(const c10::OperatorHandle& op) {
  const auto& name = op.operator_name().name;
  return name == "c10d::allreduce_" || name == "c10d::_allgather_base_" || name == "c10d::_reduce_scatter_base_";
}

bool has_finished(const Collective& collective) try {
  if (collective.process != forks::process()) return false;
  if (collective.is_on_cpu) return collective.work.use_count() == 1 || collective.work->isCompleted();
  if (!collective.work->isCompleted()) return false;
  // Gloo's copies to the device may still be running. This puts the current stream behind them.
  collective.work->synchronize();
  return true;
} catch (const std::exception&) {
  return false;  // The program hears of the failure from its own handle.
}

}  // namespace

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::function_ref<void()> start) {
  Collective collective;
  std::vector<at::Tensor> leased;
  ops::for_each_tensor(ops::arguments_of(op, stack), [&](const at::Tensor& tensor, ops::Position) {
    Lock lock;
    const auto cell = cell_of(tensor);
    if (!cell || !cell->account || cell->account->is_closed()) return;
    collective.operands.emplace_back(cell);
    collective.is_on_cpu &= tensor.is_cpu();
    leased.push_back(tensor);
  });
  // If the end of the collective cannot be known, each lease lasts as long as its tensor.
  auto lease_for_good = c10::make_scope_exit([&] {
    LeasingForGood for_good(true);
    for (const auto& tensor : leased) tensor.storage();
  });
  if (IsStarting starting(true); true) start();
  collective.work = work_among(torch::jit::last(stack, op.schema().returns().size()));
  if (leased.empty() || !collective.work || !(collective.is_on_cpu || is_never_grouped(op))) return;
  lease_for_good.release();
  Lock lock;
  unfinished.push_back(std::move(collective));
}

bool is_asked_by_collective(const Cell& cell) {
  return cell.collectives > 0 && (IsStarting::active || !PyGILState_GetThisThreadState());
}

bool has_unfinished_collectives() { return !unfinished.empty(); }

bool wait_for_a_collective() {
  const size_t count = unfinished.size();
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (unfinished.size() == count && !std::ranges::all_of(unfinished, &Collective::is_overdue)) {
    without_gil([] { std::this_thread::sleep_for(kBetweenLooks); });
    end_leases_of_finished_collectives();
    if (std::chrono::steady_clock::now() < deadline) continue;
    for (auto& collective : unfinished) collective.is_overdue = true;
  }
  return unfinished.size() < count;
}

void end_leases_of_finished_collectives() {
  // Their tensors die after the walk, since a death may run any code.
  std::list<Collective> finished;
  for (auto next = unfinished.begin(); next != unfinished.end();)
    if (const auto each = next++; has_finished(*each)) finished.splice(finished.end(), unfinished, each);
  for (auto& collective : finished)
    for (auto& operands = collective.operands; !operands.empty();) {
      const auto cell = operands.front().cell();
      operands.pop_front();
      try_to_take_address_back(cell);
    }
}

}  // namespace memkit::pool
