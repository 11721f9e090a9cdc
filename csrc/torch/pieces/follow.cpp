// An operator that makes each row from a few rows of matrices becomes a step of the graph, if its split rule has the
// whole's bits in any slice.
#include <torch/csrc/autograd/graph_task.h>

#include "torch/lazy/evaluate.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/ops/facts.h"
#include "torch/pieces/matrix.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pieces/trials.h"
#include "torch/split/loops.h"

namespace memkit::pieces {
namespace {

// A real operand is copied if it has at most one row's elements, or this part of the result's.
constexpr int64_t kResultOverCopied = 64;
// A slice of the result may have to be a group of so many rows.
constexpr int64_t kMostRowsInASlice = 8;

c10::OperatorHandle operator_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Null if the program could change the tensor, and it is too large to copy.
lazy::ValuePtr leaf_of(const at::Tensor& tensor, const Rows& result) {
  const auto geometry = Geometry::of(tensor);
  const Range read = geometry.footprint();
  const auto& storage = lazy::storage_of(tensor);
  const int64_t count = read.size() / geometry.itemsize();
  if (count <= std::max(result.columns, result.rows * result.columns / kResultOverCopied)) {
    const auto copy = lazy::guarded_if_lazy(geometry.elements(0, count).over(storage)).clone();
    return leaf_over({copy.storage(), -int64_t(read.begin)}, read.end);
  }
  // Nobody changes a gradient that another holds.
  const bool is_gradient = torch::autograd::get_current_graph_task_id() >= 0;
  return is_gradient && (!lazy::LazyStorage::of(tensor) || pool::cell_of(tensor)) ? leaf_over({storage}, read.end)
                                                                                  : nullptr;
}

// A dispatch mode is shown one tile, and must leave it as it is.
void show_a_tile(const Matrix& matrix) {
  const lazy::Step& step = *matrix.value->step;
  const Range rows{0, matrix.tiles().size(0) * matrix.row_bytes()};
  const auto slice = lazy::slices_of(step, lazy::part_to_compute(step, rows, /*sliceable=*/true))[0];
  auto read = [&](const lazy::ValuePtr& value, Range range) { return lazy::Evaluation({{value, range}}).run({}); };
  as_piece(step.call.op.schema().name(), [&] {
    std::list<lazy::Window> windows;
    lazy::Window target;
    if (const Range written = slice.target.footprint(); step.written) {
      ops::WithoutDispatchModes unseen;
      target = {
          read(matrix.value->previous, written).over(step.target.elements(0, slice.target.numel())).clone().storage()};
    }
    const auto result = lazy::replay(
        step, slice, matrix.device, target, [&](const lazy::Value& source, Range range) -> const lazy::Window& {
          const auto found =
              std::ranges::find(step.sources, &source, [](const auto& each) { return each.value.get(); });
          return windows.emplace_back(read(found->value, range));
        });
    return step.written ? target.over(slice.target) : result.contiguous();
  });
}

bool is_exact_in_any_slice(const split::Split& split) {
  return split.rounds_once || split.is_exact_anywhere() || (split::tails_of(split.op) && rounds_alike(split));
}

// The result, which lies as `model`'s rows do. Undefined if there is no rule.
at::Tensor record(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, const at::Tensor& model) {
  auto splits = split::Split::of(op, arguments);
  if (splits.size() != 1 || op.schema().returns().size() != 1 || !splits[0].foresee_result()) return {};
  auto& split = splits[0];
  const bool in_place = op.schema().is_mutable();
  const auto& first = split.operands[0].tensor;
  if (in_place && !(matrix_of(first) && first.nbytes() == matrix_of(first)->nbytes())) return {};
  const auto target = in_place ? Geometry::of(first) : split.result;
  const auto like = matrix_of(model);
  if (!target || !target->is_contiguous() || target->sizes.back() < model.size(-1) || !is_exact_in_any_slice(split))
    return {};

  const int64_t columns = target->sizes.back();
  const auto matrix = std::make_shared<Matrix>(
      Matrix{{target->numel() / columns, columns, target->dtype, like->device, like->folder}, nullptr, {}});
  const auto value = matrix->value = std::make_shared<lazy::Value>(matrix->nbytes(), matrix->device);
  auto& step = value->step.emplace(lazy::Step{{op, arguments, like->device.type()}, *target});
  step.call.settings.grad = step.call.settings.autocast = false, step.call.settings.threads.reset();
  bool is_recorded = true;
  ops::for_each_tensor(arguments, [&](const at::Tensor& tensor, ops::Position position) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() || !is_recorded) return;
    const ops::WithoutDispatchModes unseen;
    const auto input = matrix_of(tensor);
    const auto operand = std::ranges::find(split.operands, position, &split::Operand::position);
    if (!input && tensor.dim() == 0) return ops::put(step.call.arguments, position, tensor.clone());
    ops::put(step.call.arguments, position, at::Tensor());
    if (!(is_recorded = !input || lies_in_rows(tensor))) return;
    if (!operand->reads && !operand->writes) return step.sources.push_back({position, nullptr, Geometry::of(tensor)});
    for (const auto& logits : input ? input->sources : decltype(input->sources)())
      if (!std::ranges::count(matrix->sources, logits)) matrix->sources.push_back(logits);
    if (operand->writes)
      return void((step.written = position, step.overwrites = false, value->previous = input->value));
    // Torch has an error for most that overlap the target.
    is_recorded = !in_place || input != matrix_of(first) || Geometry::of(tensor) == *target;
    step.sources.push_back({position, input ? input->value : leaf_of(tensor, *matrix), Geometry::of(tensor)});
    is_recorded &= bool(step.sources.back().value);
  });
  if (!is_recorded) return {};
  const at::Tensor written = in_place ? first : at::Tensor();
  step.sliceable = true;
  if (!split.is_flat()) {
    step.slices = std::make_shared<split::Slices>(std::move(split), target->numel());
    if (step.slices->widened({0, 1}).count > kMostRowsInASlice * columns) return {};
  }
  if (ops::is_under_dispatch_mode()) show_a_tile(*matrix), matrix->rest();
  if (in_place) return set_matrix(written, matrix), written;
  return tensor_of(matrix, *target);
}

}  // namespace

Results follow(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> given) {
  at::Tensor model;
  ops::for_each_tensor(given, [&](const at::Tensor& tensor, ops::Position) {
    if (!model.defined() && matrix_of(tensor)) model = tensor;
  });
  if (!model.defined() || !lies_in_rows(model)) return {};
  auto arguments = ops::copy_arguments(given);
  const auto& name = op.operator_name();
  // Its kernel is `cat`, with one more dimension in each part.
  const bool stacks = name.name == "aten::stack" && name.overload_name.empty();
  if (stacks && arguments[1].toInt() != 0) return {};
  // Its kernel copies an operand that is not contiguous.
  const bool copies = ops::listed("splits_as_softmax", name) != ops::Listed::kNo;
  bool has_all = true;
  ops::for_each_tensor(given, [&](const at::Tensor& tensor, ops::Position position) {
    if (stacks) ops::put(arguments, position, (ops::WithoutDispatchModes(), tensor.unsqueeze(0)));
    if (!copies || tensor.is_contiguous()) return;
    const auto dense = record(operator_named("aten::clone"), {tensor, c10::MemoryFormat::Contiguous}, model);
    has_all &= dense.defined();
    ops::put(arguments, position, dense);
  });
  const auto result = has_all ? record(stacks ? operator_named("aten::cat") : op, arguments, model) : at::Tensor();
  return result.defined() ? Results({result}) : std::nullopt;
}

}  // namespace memkit::pieces
