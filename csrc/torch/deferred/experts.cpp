// A grouped product takes the matrices of all experts as one operand, and reads only those that have been given rows.
// So only those are fetched, each to its place, and the kernel runs on the shapes that it always has.
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/pieces/copies.h"
#include "torch/pool/scope.h"

namespace memkit::deferred {
namespace {

// With more rows for each expert, a GPU's host would wait for the offsets only to learn that all are routed.
constexpr int64_t kMostRowsForEachExpert = 4;

std::vector<int64_t> routed_experts(const at::Tensor& offsets) {
  ops::WithoutDispatchModes unseen;
  const auto ends = offsets.to(c10::kCPU, c10::kLong, /*non_blocking=*/false, /*copy=*/true).contiguous();
  std::vector<int64_t> routed;
  for (int64_t expert = 0, begin = 0; expert < ends.numel(); ++expert)
    if (const int64_t end = ends.const_data_ptr<int64_t>()[expert]; end != std::exchange(begin, end))
      routed.push_back(expert);
  return routed;
}

}  // namespace

bool run_on_routed_experts(pool::Account& account, const lazy::Call& call) {
  if (call.op.operator_name().name != "aten::_grouped_mm" || !call.argument("offs").isTensor()) return false;
  const auto &rows = call.operands[0].tensor, &experts = call.operands[1].tensor;
  const auto offsets = call.argument("offs").toTensor();
  const auto cell = pool::cell_of(experts);
  if (!cell || !cell->is_state() || cell->account.get() != &account) return false;
  cell->is_read_in_parts =
      rows.dim() == 2 && experts.dim() == 3 && offsets.defined() && offsets.numel() == experts.size(0) &&
      experts.nbytes() == cell->size && experts.is_non_overlapping_and_dense() &&
      experts.stride(0) == experts.size(1) * experts.size(2) && !call.autograd_is_watching() &&
      !c10::GradMode::is_enabled() && (rows.is_cpu() || rows.size(0) <= kMostRowsForEachExpert * experts.size(0)) &&
      account.is_short_of(0) && !account.mover().is_dry() && int64_t(cell->size) <= account.room() &&
      !call.is_under_dispatch_mode() && !at::autocast::is_autocast_enabled(rows.device().type());
  if (!cell->is_read_in_parts || cell->place != pool::Cell::Place::kAbsent || cell->source) return false;

  const pool::Claim room(cell->account, cell->size);
  auto whole = account.new_part(cell->buffer.home, 0, cell->size, /*fetches=*/false, /*urgent=*/true);
  auto free = c10::make_scope_exit([&] { account.mover().release(whole); });
  const int64_t nbytes = cell->size / experts.size(0);
  std::vector<int64_t> routed;
  meter::Meter::leave_out(account.device(), [&] {
    ops::IsInsideKernel plain_results(true);
    routed = routed_experts(offsets);
  });
  for (int64_t expert : routed) {
    const auto place = Geometry::contiguous({0}, c10::kByte).elements(expert * nbytes, (expert + 1) * nbytes);
    pieces::Loading(cell->buffer.home, expert * nbytes, place.over(whole.resident)).finish();
    account.mover().count_use_in_place(cell->buffer.home, nbytes, /*writes=*/false);
  }
  // The other operands may be cells, so the call begins again from the top.
  std::optional<pool::Scope> charged;
  if (account.options().owns_results && !pool::Scope::current()) charged.emplace(cell->account);
  call.stack[call.stack.size() - call.arguments().size() + 1] = Geometry::of(experts).over(whole.resident);
  call.op.callBoxed(call.stack);
  return true;
}

}  // namespace memkit::deferred
