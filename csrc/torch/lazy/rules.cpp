#include "torch/lazy/rules.h"

#include <sstream>
#include <unordered_map>

namespace memkit::lazy {
namespace {

// A name covers every overload that has no entry of its own. Names with `*` also cover the in-place form.
constexpr std::pair<Kind, const char*> kRules[] = {
    {Kind::kEmpty, "empty.memory_format empty_strided"},
    {Kind::kFactory,
     "zeros ones full rand randn randint normal.float_float empty_permuted empty_like zeros_like ones_like full_like "
     "rand_like randn_like randint_like new_empty new_empty_strided new_zeros new_ones new_full"},
    {Kind::kSequence, "arange. arange.start arange.start_step linspace. logspace. eye. eye.m"},
    {Kind::kComposite, "clone _to_copy"},
    {Kind::kView,
     "alias detach* view _unsafe_view _reshape_alias as_strided* expand permute t* transpose* select slice squeeze* "
     "unsqueeze* split split_with_sizes unsafe_split unsafe_split_with_sizes unbind diagonal unfold view_as_real "
     "view_as_complex lift_fresh is_same_size is_set_to"},
    {Kind::kSetData, "_has_compatible_shallow_copy_type"},
    {Kind::kSet, "set_.source_Tensor"},
    {Kind::kIsPinned, "is_pinned"},
    {Kind::kFill, "fill_ zero_"},
    {Kind::kCopy, "copy_"},
    {Kind::kDraw, "uniform_ normal_"},
    {Kind::kOpaqueDraw, "random_ bernoulli_.float exponential_ cauchy_ log_normal_ geometric_"},
    {Kind::kArithmetic, "add* sub* mul* div.Tensor div_.Tensor div.Scalar div_.Scalar neg*"},
    {Kind::kPointwise,
     "rsub abs* sign* sqrt* rsqrt* reciprocal* pow* exp* exp2* expm1* log* log2* log10* log1p* sin* cos* tan* tanh* "
     "sigmoid* erf* erfinv* floor* ceil* round* trunc* relu* clamp* clamp_min* clamp_max* maximum minimum lerp* "
     "addcmul* addcdiv* eq ne lt le gt ge logical_not logical_and logical_or bitwise_not* bitwise_and* bitwise_or* "
     "where.self masked_fill.Scalar masked_fill_.Scalar"},
    {Kind::kRehearsed,
     "cat stack repeat flip roll tril* triu* index.Tensor index_select index_put_ index_fill_ constant_pad_nd "
     "eye.out eye.m_out linalg_qr geqrf linalg_householder_product"},
    {Kind::kReader,
     "_local_scalar_dense equal any all sum mean std var max min amax amin aminmax argmax argmin linalg_vector_norm "
     "mm mv addmm dot"},
};

std::unordered_map<c10::OperatorHandle, Kind>& kinds = *new std::unordered_map<c10::OperatorHandle, Kind>;

std::unordered_map<std::string, Kind> rules_by_name() {
  std::unordered_map<std::string, Kind> rules;
  for (auto [kind, names] : kRules) {
    std::istringstream words(names);
    for (std::string name; words >> name;) {
      if (name.ends_with('*')) {
        name.pop_back();
        rules["aten::" + name + "_"] = kind;
      }
      rules["aten::" + name] = kind;
    }
  }
  return rules;
}

Kind classify(const c10::OperatorHandle& op, const std::unordered_map<std::string, Kind>& rules) {
  const auto& name = op.operator_name();
  if (auto rule = rules.find(name.name + "." + name.overload_name); rule != rules.end()) return rule->second;
  auto rule = rules.find(name.name);
  if (rule != rules.end() && rule->second == Kind::kSetData) return rule->second;
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
    return rule != rules.end() && rule->second == Kind::kFactory ? Kind::kFactory : Kind::kComposite;
  if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) return Kind::kOpaque;
  if (rule != rules.end()) return rule->second;
  return op.hasTag(at::Tag::pointwise) ? Kind::kReader : Kind::kOpaque;
}

}  // namespace

Kind kind_of(const c10::OperatorHandle& op) {
  auto found = kinds.find(op);
  return found == kinds.end() ? Kind::kReal : found->second;
}

std::vector<c10::OperatorHandle> classify_operators() {
  const auto rules = rules_by_name();
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> operators;
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    kinds[*op] = classify(*op, rules);
    operators.push_back(*op);
  }
  return operators;
}

}  // namespace memkit::lazy
