// Adding an operator to a batch.
#include <ATen/ops/ones.h>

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

// One that has as many elements as the batch.
struct Operand {
  ops::Position position;
  at::Tensor tensor;
  CellPtr cell;
  bool reads, writes;
};

struct Trial {
  at::Tensor result;
  std::vector<std::pair<ops::Position, at::Tensor>> operands;
};

// For the step's errors, the type of its result, and the writes that it counts in each operand's version. Torch counts
// those in another place for each kind of operator, so the trial passes through autograd as far as the caller would.
Trial try_on_one_element(const ops::CapturedCall& call, c10::ArrayRef<Operand> operands,
                         c10::DispatchKeySet callers_excluded_keys) {
  Trial trial;
  auto stack = ops::copy_arguments(call.arguments);
  for (const auto& operand : operands)
    ops::put(stack, operand.position,
             trial.operands.emplace_back(operand.position, at::ones({1}, operand.tensor.options())).second);
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - (c10::autograd_dispatch_keyset_with_ADInplaceOrView - callers_excluded_keys);
  c10::impl::ForceDispatchKeyGuard through_autograd(keys);
  call.run(stack);
  ops::for_each_tensor(stack, [&](const at::Tensor& tensor, ops::Position) { trial.result = tensor; });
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

// The batch of all that the operands wait for. Those that could not run with it have run.
std::shared_ptr<Batch> joint_batch(pool::Account& account, c10::ArrayRef<Operand> operands, int64_t numel,
                                   Tails tails) {
  auto batch = std::make_shared<Batch>(account.shared_from_this(), numel, tails);
  auto can_join = [&](const Batch& other) {
    return other.numel == batch->numel && other.threads == batch->threads && other.stream == batch->stream &&
           other.process == batch->process && other.steps.size() < kMostSteps &&
           (other.tails == batch->tails || other.tails == Tails::kNowhere || batch->tails == Tails::kNowhere);
  };
  for (const auto& operand : operands) {
    const auto other = operand.cell && (operand.reads || operand.writes) ? batch_of(*operand.cell) : nullptr;
    if (other && other != batch) can_join(*other) ? batch->absorb(*other) : other->run();
  }
  return batch;
}

// Its target is the result if there is one, and otherwise the first operand that it writes.
void add_step(Batch& batch, ops::CapturedCall call, c10::ArrayRef<Operand> operands, const at::Tensor& result) {
  auto flat = [&](const at::Tensor& tensor) { return Geometry::contiguous({batch.numel}, tensor.scalar_type()); };
  const Operand* target = result.defined() ? nullptr : std::ranges::find_if(operands, &Operand::writes);
  const at::Tensor& written = target ? target->tensor : result;
  lazy::Step step{std::move(call), flat(written)};
  step.sliceable = true;  // The batch cuts where its operators' tails allow.
  if (target) step.written = target->position, step.overwrites = !target->reads;
  // Its kernel may allocate a result, and a copy of an operand in another type.
  int64_t itemsize = written.itemsize();
  bool has_other_type = false;
  for (const auto& operand : operands) {
    itemsize = std::max<int64_t>(itemsize, operand.tensor.itemsize());
    has_other_type |= operand.tensor.dtype() != written.dtype();
    if (&operand == target) continue;
    auto& source =
        step.sources.emplace_back(lazy::Source{operand.position, nullptr, flat(operand.tensor), operand.writes});
    if (operand.reads || operand.writes)
      source.value = (operand.cell ? batch.member_for(operand.cell) : batch.add_plain(operand.tensor)).latest;
  }
  batch.temporary_itemsize = std::max(batch.temporary_itemsize, (!target + has_other_type) * itemsize);
  const auto cell = pool::cell_of(written);
  auto& member = cell ? batch.member_for(cell) : batch.add_plain(written);
  const auto value = std::make_shared<lazy::Value>(member.latest->nbytes, member.latest->device);
  if (!step.overwrites) value->previous = member.latest;
  value->keeper = member.place, value->step = std::move(step);
  member.before_latest = std::exchange(member.latest, value);
  batch.steps.push_back(value);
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
  const bool is_inference = c10::InferenceMode::is_enabled();
  ops::BareKernels bare;
  ops::CapturedCall captured(call.op, call.arguments(), device.type());
  captured.settings.grad = captured.settings.autocast = false;
  std::vector<Operand> operands;
  size_t bytes = 0;
  bool must_run_now = false;
  for (const auto& operand : call.operands) {
    const auto& tensor = operand.tensor;
    const auto cell = pool::cell_of(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    if (tensor.numel() == 1 && tensor.dim() <= model.dim() && !operand.written && !operand.has_recipe()) {
      ops::put(captured.arguments, operand.position, copy_of_scalar(tensor));
      continue;
    }
    if (!lie_alike(tensor, model) || tensor.device() != device || operand.has_recipe() ||
        (cell && (cell->has_address_out() || cell->stand_in || tensor.nbytes() != cell->size)) ||
        (operand.written && !lazy::Call::may_write(tensor)))
      return false;
    const bool overwrites = operand.written && (facts.overwrites || call.op.schema().name() == "aten::_foreach_copy_");
    operands.push_back(
        {operand.position, tensor, cell, !overwrites && !facts.reads_only_shapes, really_writes(call, operand)});
    ops::put(captured.arguments, operand.position, at::Tensor());
    bytes += cell ? cell->size : 0;
    must_run_now |= !cell;
  }
  if (bytes == 0 || (must_run_now && int64_t(bytes) <= room_for_parts(account) && !facts.makes_results)) return false;

  const auto trial = try_on_one_element(captured, operands, callers_excluded_keys);
  if (facts.makes_results ? trial.result.dim() != 1 : std::ranges::none_of(operands, &Operand::writes)) return false;
  for (const auto& operand : call.operands)
    if (really_writes(call, operand)) writes::announce(lazy::storage_of(operand.tensor));

  const auto batch = joint_batch(account, operands, model.numel(), *tails);
  at::Tensor result;
  if (facts.makes_results) {
    auto geometry = Geometry::of(model);
    geometry.dtype = trial.result.scalar_type(), geometry.offset = 0;
    const c10::InferenceMode as_the_callers(is_inference);
    result = lazy::guarded_if_lazy(geometry.over(account.new_storage(model.numel() * geometry.itemsize())));
    pool::cell_of(result)->note_write();
  }
  for (const auto& operand : operands)
    if (operand.cell && operand.writes) operand.cell->note_write();
  add_step(*batch, std::move(captured), operands, result);
  if (must_run_now) batch->run_or_forget_the_last_step();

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
