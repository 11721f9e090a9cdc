#include "torch/split/draft.h"

#include <ATen/Parallel.h>

#include "torch/ops/facts.h"
#include "torch/ops/keys.h"

namespace memkit::split {
namespace {

struct Rule {
  const char* fact;  // In the table of operators.
  Drafts (*write)(Draft);
  int64_t most_growth;
};

constexpr int64_t kLittle = 16, kMuch = 4096;
constexpr Rule kPointwise{"", &pointwise, kLittle};
constexpr Rule kRules[] = {
    {"splits_as_concatenation", &concatenation, kLittle},
    {"splits_as_padding", &padding, kLittle},
    {"splits_as_slice_gradient", &slice_gradient, kMuch},
    {"splits_as_gathering", &gathering, kLittle},
    {"splits_as_embedding", &embedding, kMuch},
    {"splits_as_embedding_gradient", &embedding_gradient, kMuch},
    {"splits_as_softmax", &softmax, kLittle},
    {"splits_as_reduction", &reduction, kLittle},
    {"splits_as_row_norm", &row_norm, kLittle},
    {"splits_as_row_norm_gradients", &row_norm_gradients, kLittle},
    {"splits_as_group_norm", &group_norm, kLittle},
    {"splits_as_batch_norm", &batch_norm, kLittle},
    {"splits_as_picked_loss_gradient", &picked_loss_gradient, kLittle},
    {"splits_as_product", &product, kMuch},
    {"splits_as_attention", &attention, kLittle},
    {"splits_as_convolution", &convolution, kMuch},
    {"splits_as_convolution_gradients", &convolution_gradients, kLittle},
    {"splits_by_planes", &planes, kMuch},
};

const Rule* find_rule(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  auto has = [&](const char* fact) { return ops::listed(fact, op.operator_name()) != ops::Listed::kNo; };
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return nullptr;
  for (const auto& rule : kRules)
    if (has(rule.fact)) return &rule;
  const auto& facts = ops::facts_of(op);
  const bool is_pointwise =
      op.hasTag(at::Tag::pointwise) || has("moves_elements") || has("pointwise") || has("splits_as_pointwise");
  const bool gives_a_tensor = schema.returns().size() == 1 && schema.returns()[0].type()->cast<c10::TensorType>();
  return is_pointwise && gives_a_tensor && !facts.random && !facts.is_view && !ops::only_calls_others(op) ? &kPointwise
                                                                                                          : nullptr;
}

const Rule* rule_of(const c10::OperatorHandle& op) {
  if (!op.operator_name().name.starts_with("aten::")) return nullptr;
  thread_local std::unordered_map<c10::OperatorHandle, const Rule*> known;
  const auto [found, is_new] = known.try_emplace(op);
  return is_new ? found->second = find_rule(op) : found->second;
}

}  // namespace

int64_t Split::most_growth(const c10::OperatorHandle& op) {
  const Rule* rule = rule_of(op);
  return rule ? rule->most_growth : 0;
}

std::vector<Split> Split::of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const Rule* rule = rule_of(op);
  if (!rule) return {};
  Draft start(op, arguments);
  if (!start.is_regular) return {};
  std::vector<Split> splits;
  for (auto& draft : rule->write(std::move(start))) {
    if (!draft.is_regular) return {};
    splits.push_back(std::move(static_cast<Split&>(draft)));
  }
  return splits;
}

Draft::Draft(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> given) : Split{handle, given.vec()} {
  const auto& facts = ops::facts_of(op);
  ops::for_each_tensor(given, [&](const at::Tensor& tensor, ops::Position position) {
    is_regular &= ops::is_ordinary(tensor.key_set());
    if (!is_regular || tensor.dim() == 0) return;
    const bool writes = facts.writes_to(position.argument, given);
    const auto& operand =
        operands.emplace_back(Operand{position, tensor, Geometry::of(tensor), !(writes && facts.overwrites), writes});
    is_regular &= tensor.device() == device() && !tensor.is_meta() && is_nested(operand.geometry) &&
                  (tensor.numel() > 0 || position.item);
  });
  is_regular &= !operands.empty();
}

bool Draft::is(const char* fact) const { return ops::listed(fact, op.operator_name()) != ops::Listed::kNo; }

std::optional<size_t> Draft::operand_named(const char* name) const {
  for (size_t i = 0; i < operands.size(); ++i)
    if (op.schema().arguments()[operands[i].position.argument].name() == name) return i;
  return std::nullopt;
}

int64_t Draft::dims_of(const char* name) const {
  const auto operand = operand_named(name);
  return operand ? operands[*operand].geometry.sizes.size() : 0;
}

int64_t Draft::size(const char* name, int64_t dim) const {
  const int64_t dims = dims_of(name);
  return -dims <= dim && dim < dims ? operands[*operand_named(name)].geometry.sizes[(dim + dims) % dims] : 0;
}

Axis& Draft::add_axis(int64_t length, int64_t multiple, std::initializer_list<NamedCut> cuts,
                      std::vector<Cut> results) {
  is_regular &= length > 0;
  auto& axis = axes.emplace_back(Axis{length, multiple, {}, std::move(results)});
  for (const auto& [name, dim, scale] : cuts)
    if (const auto operand = operand_named(name)) cut(axis, *operand, dim, scale);
  return axis;
}

void Draft::cut(Axis& axis, size_t operand, int64_t dim, int64_t scale) {
  const auto& sizes = operands[operand].geometry.sizes;
  if (dim < 0) dim += sizes.size();
  if (dim < 0 || dim >= std::ssize(sizes) || sizes[dim] == 1) return;
  is_regular &= sizes[dim] == axis.length * scale;
  axis.operands.push_back({operand, dim, scale});
}

Axis& Draft::add_common_axis(int64_t length, int64_t dim, int64_t result_dim) {
  auto& axis = add_axis(length, usual_multiple(length), {}, {});
  for (size_t operand = 0; operand < operands.size(); ++operand) cut(axis, operand, dim);
  for (size_t result = 0; result < op.schema().returns().size(); ++result) axis.results.push_back({result, result_dim});
  return axis;
}

void Draft::pair(std::initializer_list<NamedCut> alike, NamedCut opposite) {
  auto mark = [&](const NamedCut& cut, int sign) {
    if (size(cut.name, cut.dim) < 2) return;
    auto& operand = operands[*operand_named(cut.name)];
    operand.paired_dim = cut.dim < 0 ? cut.dim + dims_of(cut.name) : cut.dim, operand.sign = sign;
  };
  for (const auto& cut : alike) mark(cut, 1);
  mark(opposite, -1);
}

void Draft::ignore_values_of(const char* name) {
  if (const auto operand = operand_named(name)) operands[*operand].reads = false;
}

void Draft::keep_threads_busy() {
  if (!device().is_cpu()) return;
  allows = [threads = int64_t(at::get_num_threads())](const Split& split, const Tile& tile) {
    int64_t in_tile = 1, in_whole = 1;
    for (size_t axis = 0; axis < split.axes.size(); ++axis)
      in_tile *= tile.intervals[axis].count, in_whole *= split.axes[axis].length;
    return in_tile >= std::min(threads, in_whole);
  };
}

}  // namespace memkit::split
