// Adding an operator to a batch.
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>

#include "torch/deferred/batch.h"
#include "torch/deferred/take_over.h"
#include "torch/ops/facts.h"
#include "torch/pool/lease.h"
#include "torch/writes/watch.h"

namespace memkit::deferred {
namespace {

constexpr size_t kMostSteps = 256;

// A fused optimizer declares its gradients written, but writes them only to unscale them.
bool really_writes(const lazy::Call& call, const lazy::Operand& operand) {
  const auto& schema = call.op.schema();
  const bool is_gradient =
      schema.name().starts_with("aten::_fused_") && schema.arguments()[operand.position.argument].name() == "grads";
  return operand.written && !(is_gradient && call.argument("grad_scale").isNone());
}

bool keeps_its_layout(const lazy::Call& call, c10::Device device) {
  const auto& names = call.op.schema().arguments();
  for (size_t i = 0; i < names.size(); ++i) {
    const auto& value = call.arguments()[i];
    const auto& name = names[i].name();
    if (value.isNone()) continue;
    if ((name == "memory_format" && value.toMemoryFormat() != c10::MemoryFormat::Preserve) ||
        (name == "device" && value.toDevice() != device) || (name == "pin_memory" && value.toBool()) ||
        (name == "layout" && value.toLayout() != c10::kStrided) || (value.isList() && value.toListRef().size() > 1))
      return false;
  }
  return true;
}

struct Trial {
  at::Tensor result;
  std::vector<std::pair<ops::Position, at::Tensor>> operands;
};

// For the step's errors, the type of its result, and the writes that it counts in each operand's version. Torch counts
// those in another place for each kind of operator, so the trial passes through autograd as far as the caller would.
Trial try_on_one_element(const Batch::Step& step, c10::Device device, c10::DispatchKeySet callers_excluded_keys) {
  Trial trial;
  for (const auto& operand : step.operands)
    trial.operands.emplace_back(*operand.position, at::ones({1}, at::TensorOptions(operand.dtype).device(device)));
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - (c10::autograd_dispatch_keyset_with_ADInplaceOrView - callers_excluded_keys);
  c10::impl::ForceDispatchKeyGuard through_autograd(keys);
  trial.result =
      step.run([&](const Batch::Operand& operand) { return trial.operands[&operand - &step.operands[0]].second; });
  return trial;
}

void count_writes(const lazy::Call& call, const Trial& trial) {
  for (const auto& operand : call.operands)
    for (const auto& [position, tried] : trial.operands)
      if (position.argument == operand.position.argument && !operand.tensor.is_inference())
        for (int64_t count = tried._version(); count > 0; --count) operand.tensor.unsafeGetTensorImpl()->bump_version();
}

// A plain tensor with the value that a tensor of one element has now.
at::Tensor copy_of_scalar(const at::Tensor& tensor) {
  const pool::Lease lease({{pool::cell_of(tensor)}});
  return (tensor.dim() ? tensor.view(1) : tensor).clone();
}

}  // namespace

bool defer(pool::Account& account, const lazy::Call& call) {
  const auto device = account.device();
  auto tails = split::tails_of(call.op);
  const auto& facts = ops::facts_of(call.op);
  if (!tails || (facts.makes_results && !account.options().owns_results) || !keeps_its_layout(call, device) ||
      call.is_under_dispatch_mode())
    return false;
  if (!device.is_cpu()) tails = Tails::kNowhere;
  const auto model =
      std::ranges::max(call.operands, {}, [](const auto& operand) { return operand.tensor.numel(); }).tensor;
  if (model.numel() < 2 || !model.is_non_overlapping_and_dense()) return false;

  const auto callers_excluded_keys = c10::impl::tls_local_dispatch_key_set().excluded_;
  ops::BareKernels bare;
  Batch::Step step{{call.op, call.arguments(), device.type()}, {}};
  step.call.settings.grad = step.call.settings.autocast = false;
  size_t bytes = 0;
  bool must_run_now = false;
  for (const auto& operand : call.operands) {
    const auto& tensor = operand.tensor;
    const auto cell = pool::cell_of(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    if (tensor.numel() == 1 && tensor.dim() <= model.dim() && !operand.written && !operand.has_recipe()) {
      ops::put(step.call.arguments, operand.position, copy_of_scalar(tensor));
      continue;
    }
    if (!lie_alike(tensor, model) || tensor.device() != device || operand.has_recipe() ||
        (cell && (cell->has_address_out() || cell->stand_in || tensor.nbytes() != cell->size)) ||
        (operand.written && !lazy::Call::may_write(tensor)))
      return false;
    const bool overwrites = operand.written && (facts.overwrites || call.op.schema().name() == "aten::_foreach_copy_");
    step.operands.push_back({operand.position,
                             cell,
                             {},
                             tensor.scalar_type(),
                             !overwrites && !facts.reads_only_shapes,
                             really_writes(call, operand)});
    if (!cell) step.operands.back().plain = Geometry::of(tensor).elements(0, tensor.numel()).over(tensor.storage());
    ops::put(step.call.arguments, operand.position, at::Tensor());
    bytes += cell ? cell->size : 0;
    must_run_now |= !cell;
  }
  if (bytes == 0 || (must_run_now && int64_t(bytes) <= room_for_parts(account) && !facts.makes_results)) return false;

  const auto trial = try_on_one_element(step, device, callers_excluded_keys);
  if (facts.makes_results && trial.result.dim() != 1) return false;
  for (const auto& operand : call.operands)
    if (really_writes(call, operand)) writes::announce(lazy::storage_of(operand.tensor));

  auto batch = std::make_shared<Batch>(account.shared_from_this(), model.numel(), *tails);
  auto can_join = [&](const Batch& other) {
    return other.numel == batch->numel && other.threads == batch->threads && other.stream == batch->stream &&
           other.process == batch->process && other.steps.size() < kMostSteps &&
           (other.tails == batch->tails || other.tails == Tails::kNowhere || batch->tails == Tails::kNowhere);
  };
  for (const auto& operand : step.operands) {
    if (!operand.cell || !operand.cell->source) continue;
    if (!can_join(*batch_of(*operand.cell))) pool::catch_up(*operand.cell);
    if (const auto other = batch_of(*operand.cell)) batch->tails = std::max(batch->tails, other->tails);
  }

  at::Tensor result;
  if (facts.makes_results) {
    auto geometry = Geometry::of(model);
    geometry.dtype = trial.result.scalar_type();
    const auto storage = account.new_storage(model.numel() * geometry.itemsize());
    step.operands.push_back({std::nullopt, pool::cell_of(storage), {}, geometry.dtype, false, true});
    result = lazy::guarded_if_lazy(geometry.over(storage));
  }
  for (const auto& operand : step.operands) {
    if (operand.cell && operand.writes) operand.cell->note_write();
    if (!operand.cell || operand.cell->source == batch) continue;
    const auto other = batch_of(*operand.cell);
    if (other) std::ranges::move(other->steps, std::back_inserter(batch->steps));
    for (const auto& cell : other ? other->cells : std::vector{operand.cell}) {
      batch->cells.push_back(cell);
      cell->source = batch;
    }
  }
  batch->steps.push_back(std::move(step));
  if (must_run_now) {
    auto forget_the_step = c10::make_scope_exit([&] {
      if (!batch->steps.empty()) batch->steps.pop_back();
    });
    batch->run();
  }

  count_writes(call, trial);
  const auto& returns = call.op.schema().returns();
  if (returns.empty()) {
    torch::jit::drop(call.stack, call.arguments().size());
  } else if (!facts.makes_results) {
    call.answer(call.operands[0].tensor);
  } else {
    call.answer(call.arguments()[0].isList() ? c10::IValue(c10::List<at::Tensor>({result})) : c10::IValue(result));
  }
  return true;
}

}  // namespace memkit::deferred
