// Clipping reads every gradient once more, after the last has been made. So each gradient's norm is taken while it is
// still resident, by the call that asked for one in the last step. If the same call comes again before anything has
// written the gradient, that is its answer.
#include <c10/util/ScopeExit.h>

#include "torch/current_stream.h"
#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/pool/lease.h"

namespace memkit::deferred {
namespace {

bool is_norm(const c10::OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  return (name == "aten::linalg_vector_norm" && overload.empty()) ||
         (name == "aten::_foreach_norm" && overload == "Scalar");
}

// The direction, and whether tiny numbers become zero.
std::pair<int, bool> rounding_of(const ops::Settings& settings) {
  const ops::SettingsGuard as_they_were(settings);
  volatile float tiny = std::numeric_limits<float>::denorm_min();
  tiny = tiny * 2;
  return {std::fegetround(), tiny == 0};
}

// The first argument is the tensor, or a list of it.
bool asks_alike(const ops::CapturedCall& one, const ops::CapturedCall& other) {
  auto is_same = [](const c10::IValue& a, const c10::IValue& b) { return a.tagKind() == b.tagKind() && a == b; };
  return one.op == other.op && one.settings.threads == other.settings.threads &&
         rounding_of(one.settings) == rounding_of(other.settings) &&
         std::equal(one.arguments.begin() + 1, one.arguments.end(), other.arguments.begin() + 1, is_same);
}

}  // namespace

bool answer_norm(pool::Account& account, const lazy::Call& call) {
  if (!is_norm(call.op) || call.operands.size() != 1 || call.is_under_dispatch_mode()) return false;
  const auto& [position, tensor, is_written] = call.operands[0];
  const auto cell = pool::cell_of(tensor);
  if (!cell || !cell->is_gradient || !call.is_on_ordinary_tensors() || !account.is_short_of(0)) return false;
  ops::CapturedCall asked(call.op, call.arguments(), account.device().type());
  if (asked.settings.autocast) return false;
  asked.settings.grad = false;
  ops::put(asked.arguments, position, at::Tensor());
  if (!account.norm_call || !asks_alike(*account.norm_call, asked))
    account.norm_call = std::make_shared<ops::CapturedCall>(std::move(asked));
  if (cell->is_older_than_norm_call) {
    account.adviser().hears_state = false;
    auto listen_again = c10::make_scope_exit([&] { account.adviser().hears_state = true; });
    call.with_offloaded_operands([&] { call.run(); });
    return true;
  }
  const auto known = std::exchange(cell->known_norm, {});
  if (!known || known->call != account.norm_call || known->of != Geometry::of(tensor) ||
      known->stream != current_stream(account.device()) || c10::InferenceMode::is_enabled())
    return false;
  call.answer(known->result);
  return true;
}

void take_norm_ahead(const at::Tensor& gradient) {
  const auto cell = pool::cell_of(gradient);
  if (!cell || !cell->account) return;
  const auto account = cell->account;
  cell->is_gradient = true;
  const auto call = account->norm_call;
  cell->is_older_than_norm_call = !call;
  if (!call || cell->place != pool::Cell::Place::kResident || cell->source || !account->is_short_of(0) ||
      gradient.requires_grad() || !ops::is_ordinary(gradient.key_set()) || account->is_capturing() ||
      !(gradient.is_floating_point() && gradient.is_non_overlapping_and_dense()))
    return;
  const pool::Lease lease({{cell}});
  ops::BareKernels bare;
  auto stack = ops::copy_arguments(call->arguments);
  const auto geometry = Geometry::of(gradient);
  const auto plain = geometry.over(cell->buffer.resident);
  stack[0] = stack[0].isList() ? c10::IValue(c10::List<at::Tensor>({plain})) : c10::IValue(plain);
  try {
    meter::Meter::leave_out(account->device(), [&] { call->run(stack); });
  } catch (const c10::Error&) {
    return;  // The call was for another gradient, and does not suit this one.
  }
  cell->known_norm = {call, geometry, current_stream(account->device()), stack.back()};
}

}  // namespace memkit::deferred
