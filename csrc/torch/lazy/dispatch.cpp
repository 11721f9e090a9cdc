// The kernel that sees every operator inside a context, and every ATen operator on a lazy tensor.
//
// It sits above autograd, so it sees composite operators whole. Other libraries' operators come here through
// `pool/foreign.h`. Without a pool, they ask for a lazy tensor's storage like any code outside the dispatcher.
#include "torch/lazy/dispatch.h"

#include <ATen/core/PythonFallbackKernel.h>

#include "torch/lazy/eager.h"
#include "torch/lazy/factories.h"
#include "torch/lazy/pinned_factories.h"
#include "torch/lazy/record.h"
#include "torch/modes.h"
#include "torch/ops/before_kernels.h"
#include "torch/ops/dispatch_modes.h"

namespace memkit::lazy {
namespace {

using IsInsideSubclass = ThreadFlag<struct IsInsideSubclassName>;

int seers_inside_subclasses = 0;  // Under the GIL.

void run_on_metadata(const Call& call) {
  {
    MetadataOnly untouched(true);
    call.run();
  }
  call.guard_results();
}

// Torch's own `set_` asks for the address of the bytes, though it needs only the metadata.
bool set_in_metadata(const Call& call) {
  const auto &self = call.operands[0].tensor, &source = call.operands[1].tensor;
  auto& impl = *self.unsafeGetTensorImpl();
  if (!can_be_lazy(self) || call.autograd_is_watching() || !call.may_write(self) ||
      !impl.allow_tensor_metadata_change() || self.dtype() != source.dtype() || self.device() != source.device())
    return false;
  const auto geometry = Geometry::of(source);
  impl.set_storage_keep_dtype(source.unsafeGetTensorImpl()->unsafe_storage());
  impl.set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  update_key(self);
  call.answer_in_place(self);
  return true;
}

// For a tensor that is about to share the storage, and may not be able to guard it.
void give_bytes(const at::Tensor& tensor) {
  auto* storage = LazyStorage::of(tensor);
  if (!storage || !storage->provider() || !storage->provider()->lends_to_any_tensor(*storage))
    return materialize(tensor);
  tensor.storage();
}

bool needs_values(Kind kind) {
  return kind != Kind::kReal && kind != Kind::kView && kind != Kind::kSetData && kind != Kind::kSet &&
         kind != Kind::kIsPinned;
}

void dispatch_lazy(const Call& call, bool inside_block) {
  if (needs_values(call.kind) && call.is_taken_over()) return;
  switch (call.kind) {
    case Kind::kFactory:
    case Kind::kComposite:
      return call.pass_on();
    case Kind::kView:
      // `torch.tensor` has filled its result through the address, and says with this operator that it is done.
      if (call.op.operator_name().name == "aten::lift_fresh") end_address_lease(call.operands[0].tensor);
      return run_on_metadata(call);
    case Kind::kSetData:
      // A tensor that takes over a lazy storage must be able to guard it.
      if (!can_be_lazy(call.operands[0].tensor)) give_bytes(call.operands[1].tensor);
      return run_on_metadata(call);
    case Kind::kSet:
      if (set_in_metadata(call)) return;
      for (const auto& operand : call.operands) give_bytes(operand.tensor);
      return call.run();
    case Kind::kIsPinned:
      if (auto* storage = LazyStorage::of(call.operands[0].tensor)) return call.answer(storage->will_be_pinned());
      break;
    case Kind::kCopy:
      if (call.operands[0].tensor.is_meta()) return run_on_metadata(call);
      break;
    default:
      break;
  }
  if (std::ranges::any_of(call.operands, &Operand::is_managed)) {
    // A checkpoint that is copied into a model under a budget must not stay in memory beside it.
    const bool sources_stay_lazy = call.kind == Kind::kCopy && call.operands[0].is_managed();
    return call.with_offloaded_operands([&] { run_for_real(call, sources_stay_lazy); });
  }
  // Outside a block too, so that `load_state_dict` of a lazy checkpoint into a lazy model reads nothing.
  const bool copies_a_recipe = call.kind == Kind::kCopy && std::ranges::all_of(call.operands, &Operand::has_recipe);
  if (!(inside_block || copies_a_recipe) || !defer(call)) run_for_real(call, inside_block);
}

void dispatch_real(const Call& call, bool inside_block, bool in_role) {
  if (call.kind == Kind::kEmpty) {
    if (inside_block ? defer_empty(call) : in_role && answer_empty_on_host(call, current_modes.host_allocator)) return;
  } else if (inside_block) {
    if (call.kind == Kind::kFactory) return call.pass_on();
    if (call.kind == Kind::kSequence && defer_sequence(call)) return;
  }
  call.run();
  if (in_role) move_to_role_allocator(call.stack.back());
}

bool any_operand(const c10::OperatorHandle& op, const torch::jit::Stack& stack,
                 bool (*is_such)(const at::TensorBase&)) {
  bool found = false;
  ops::for_each_tensor(ops::arguments_of(op, stack),
                       [&](const at::Tensor& tensor, Position) { found |= is_such(tensor); });
  return found;
}

bool is_subclass(const at::TensorBase& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

void catch_inner_operator(const ops::KernelCall& call) {
  if (!IsInsideSubclass::active) return call.run();
  IsInsideSubclass only_its_own(false);
  ops::IsInsideKernel makes_cells(false);
  const auto now = c10::impl::tls_local_dispatch_key_set();
  if (!now.excluded_.has(kTensorKey) || !any_operand(call.op, call.stack, &is_managed)) return call.run();
  c10::impl::ForceDispatchKeyGuard with_our_key(now.included_, now.excluded_.remove(kTensorKey));
  call.op.redispatchBoxed(call.keys.add(kTensorKey), &call.stack);
}

}  // namespace

SeeingInsideSubclasses::SeeingInsideSubclasses() {
  ops::set_gate(ops::Gatekeeper::kSubclasses, &catch_inner_operator);
  ++seers_inside_subclasses;
}

SeeingInsideSubclasses::~SeeingInsideSubclasses() {
  if (--seers_inside_subclasses == 0) ops::set_gate(ops::Gatekeeper::kSubclasses, nullptr);
}

void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  MetadataOnly nested_operators_may_read(false);
  IsInsideSubclass has_come_here(false);
  const bool modes_apply = keys.has(kModeKey);
  std::optional<ModesGuard> role_off;
  if (modes_apply && current_modes.host_allocator && !is_served_by_role(op))
    role_off.emplace(Modes{current_modes.lazy});

  std::optional<at::impl::MaybeSetTLSOnEntryGuard> snapshot;  // All that torch's own kernel for our key does.
  std::optional<ops::WithoutDispatchModes> unseen;
  if (keys.has(c10::DispatchKey::Python)) {
    snapshot.emplace();
    // The operators that a mode calls do not come back here, so a provider must lend its bytes around the mode. In any
    // other case, lazy operands get their bytes for good, when the kernel asks for them.
    const bool has_subclass = any_operand(op, *stack, &is_subclass), is_tracing = ops::is_under_tracing_mode();
    if (has_subclass || is_tracing || !any_operand(op, *stack, &is_managed)) {
      IsInsideSubclass inside(has_subclass && !is_tracing);
      return op.redispatchBoxed(ops::below(kModeKey, keys), stack);
    }
    // A view that has been through Python can no longer be made a guarded tensor.
    if (!needs_values(kind_of(op))) unseen.emplace(), keys = keys.remove(c10::DispatchKey::Python);
  }
  const Call call(op, keys, *stack);
  bool any_lazy = false;
  for (const auto& operand : call.operands) {
    update_key(operand.tensor);
    any_lazy |= LazyStorage::of(operand.tensor) != nullptr;
  }
  const bool inside_block = modes_apply && current_modes.lazy;
  // What the tape records or a mode sees must really run, so under them only managed tensors stay lazy.
  const bool is_watched = call.keys.has(ops::kTapeKey) || call.is_under_dispatch_mode();
  const bool needs_bytes = is_watched && std::ranges::any_of(call.operands, &Operand::has_recipe);
  if (!call.is_on_ordinary_tensors() || needs_bytes) {
    call.with_offloaded_operands([&] {
      for (const auto& operand : call.operands) materialize(operand.tensor);
      call.run();
    });
  } else if (!any_lazy) {
    dispatch_real(call, inside_block, modes_apply && current_modes.host_allocator);
  } else if (call.keys.has_any(c10::autocast_dispatch_keyset)) {
    call.pass_on();  // Autocast makes its casts and calls the operator again.
  } else {
    dispatch_lazy(call, inside_block);
  }
}

}  // namespace memkit::lazy

void memkit::install_kernels() {
  // Never unregistered: lazy tensors may outlive every destructor.
  [[maybe_unused]] static auto* registrations = [] {
    auto& dispatcher = c10::Dispatcher::singleton();
    auto boxed = c10::KernelFunction::makeFromBoxedFunction<&lazy::dispatch>();
    TORCH_CHECK(!dispatcher.hasBackendFallbackForDispatchKey(ops::kModeKey), "the dispatch key ", ops::kModeKey,
                " is taken, by torch or by another library.");
    TORCH_CHECK(ops::comes_before(ops::kTensorKey, ops::kModeKey) &&
                    ops::comes_before(ops::kModeKey, c10::DispatchKey::AutocastCUDA),
                "the dispatch keys ", ops::kTensorKey, " and ", ops::kModeKey,
                " are not in that order above autocast.");
    auto* handles = new std::vector<c10::RegistrationHandleRAII>;
    // Torch has the fallback for this key, so each operator gets a kernel of its own.
    for (const auto& op : lazy::classify_operators())
      handles->push_back(dispatcher.registerImpl(op.operator_name(), ops::kTensorKey, boxed, {}, {}, "torch-memkit"));
    handles->push_back(dispatcher.registerFallback(ops::kModeKey, boxed, "torch-memkit"));
    return handles;
  }();
}
