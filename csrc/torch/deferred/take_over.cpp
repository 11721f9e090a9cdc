#include "torch/deferred/take_over.h"

#include <torch/csrc/autograd/graph_task.h>

#include "torch/ops/facts.h"
#include "torch/pool/scope.h"

namespace memkit::deferred {
namespace {

// Memory that cannot move may fill the budget. It is exceeded then anyway, and tiles of a few elements would crawl.
constexpr int64_t kLeastRoomForParts = 8;

// A tape must see each operator run, and the gradients that a backward pass hands on are needed at once.
bool is_in_a_pass() { return ops::InterceptGuard::active() || torch::autograd::get_current_graph_task_id() >= 0; }

// Without gradients, nothing keeps what lies between the operators of a chain, so in a batch that is never written.
bool joins_a_chain(pool::Account& account, const lazy::Call& call, int64_t nbytes) {
  const bool is_recorded = ops::InterceptGuard::announces_writes() || torch::autograd::get_current_graph_task_id() >= 0;
  const auto scope = pool::Scope::current();
  if (is_recorded || ops::IsInsideKernel::active || (scope && scope.get() != &account) ||
      !account.overflow().is_needed_for(nbytes) || !defer(account, call))
    return false;
  account.overflow().note_tiles(call.op.operator_name().name, nbytes);
  return true;
}

}  // namespace

int64_t room_for_parts(const pool::Account& account) {
  return std::max(account.room(), account.limit() / kLeastRoomForParts);
}

bool take_over(pool::Account& account, const lazy::Call& call) {
  int64_t bytes = 0, largest = 0;
  bool is_behind = false, has_state = false;
  for (const auto& operand : call.operands) {
    if (!operand.is_managed()) continue;
    const auto cell = pool::cell_of(operand.tensor);
    // Another operator is at work on it, or it is another budget's.
    if (!cell || cell->account.get() != &account || cell->leases > 0) return false;
    bytes += cell->size, largest = std::max<int64_t>(largest, cell->size);
    is_behind |= bool(cell->source);
    has_state |= cell->is_state();
  }
  if (run_in_blocks(account, call) || run_on_routed_experts(account, call)) return true;
  const auto& facts = ops::facts_of(call.op);
  if (call.autograd_is_watching() && !facts.reads_only_shapes) return false;
  if (!is_in_a_pass() && answer_norm(account, call)) return true;
  const bool makes_cells = account.options().owns_results && !call.op.schema().is_mutable();
  if (!is_behind && !account.is_short_of(makes_cells ? bytes : 0)) return false;
  if (ops::IsInsideKernel::active && facts.makes_results) return false;
  if (!has_state && joins_a_chain(account, call, bytes + facts.makes_results * largest)) return true;
  // An optimizer may run in a hook of the backward pass. Its operators read state, or what is put off already.
  const bool updates_state = (has_state || is_behind) && !ops::InterceptGuard::active();
  if (is_in_a_pass() && (!updates_state || facts.makes_results)) return false;
  return split_lists(call, account.device()) || (updates_state && defer(account, call));
}

}  // namespace memkit::deferred
