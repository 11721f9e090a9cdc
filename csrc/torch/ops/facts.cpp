#include "torch/ops/facts.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <sstream>
#include <unordered_map>
#include <unordered_set>

#include "torch/ops/table.h"

namespace memkit::ops {
namespace {

struct Row {
  std::unordered_set<std::string> names;
  std::vector<std::string> prefixes;
};

std::unordered_map<std::string, Row> read_table() {
  std::unordered_map<std::string, Row> rows;
  std::istringstream words(kOperatorTable);
  Row* row = nullptr;
  for (std::string word; words >> word;) {
    const std::string stem = word.substr(0, word.size() - 1);
    if (word.starts_with('#')) {
      std::getline(words, word);
    } else if (word.ends_with(':')) {
      row = &rows[stem];
    } else if (word.ends_with('*')) {
      row->prefixes.push_back("aten::" + stem);
    } else if (word.ends_with('+')) {
      row->names.insert({"aten::" + stem, "aten::" + stem + "_"});
    } else {
      row->names.insert("aten::" + word);
    }
  }
  return rows;
}

std::optional<size_t> argument_named(const c10::FunctionSchema& schema, std::initializer_list<const char*> names) {
  for (const char* name : names)
    if (auto index = schema.argumentIndexWithName(name)) return *index;
  return std::nullopt;
}

// A mask picks no element twice.
bool are_masks(const c10::IValue& indices) {
  bool masks = true;
  for_each_tensor(indices, [&](const at::Tensor& index, Position) { masks &= index.scalar_type() == c10::kBool; });
  return masks;
}

}  // namespace

Listed listed(const std::string& fact, const c10::OperatorName& name) {
  static const auto& rows = *new auto(read_table());
  const Row& row = rows.at(fact);
  if (row.names.contains(name.name + "." + name.overload_name)) return Listed::kByOverload;
  auto starts_name = [&](const std::string& prefix) { return name.name.starts_with(prefix); };
  return row.names.contains(name.name) || std::ranges::any_of(row.prefixes, starts_name) ? Listed::kByName
                                                                                         : Listed::kNo;
}

Facts::Facts(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  auto has = [&](const char* fact) { return listed(fact, op.operator_name()) != Listed::kNo; };
  generator = argument_named(schema, {"generator"});
  random = op.hasTag(at::Tag::nondeterministic_seeded) || generator;
  leaves_uninitialized = has("leaves_uninitialized");
  reads_only_shapes = has("reads_only_shapes") && !schema.is_mutable();
  overwrites = has("overwrites");
  multiplies_matrices = has("multiplies_matrices");
  changes_shape = op.hasTag(at::Tag::inplace_view);
  makes_results = std::ranges::any_of(schema.returns(), [](const auto& result) { return !result.alias_info(); });
  is_view = !makes_results && !schema.is_mutable() && !schema.returns().empty();

  // Other libraries' operators may communicate or keep state.
  has_outside_state_ = !(name.starts_with("aten::") || name.starts_with("memkit::")) || has("has_outside_state") ||
                       op.hasTag(at::Tag::nondeterministic_bitwise);
  races_on_indices_ = has("races_on_indices");
  repeats_on_accelerator_ =
      (op.hasTag(at::Tag::pointwise) || has("repeats_on_accelerator")) && name.find("backward") == name.npos;
  scans_ = has("scans");
  convolves_ = has("convolves");
  training_ = argument_named(schema, {"training", "train", "use_input_stats"});
  transposed_ = argument_named(schema, {"transposed"});
  indices_ = argument_named(schema, {"indices"});

  const bool collective = name.starts_with("c10d::"), updates_state = has("updates_state");
  for (const auto& argument : schema.arguments()) {
    const bool declared = argument.alias_info() && argument.alias_info()->isWrite() && !changes_shape;
    const bool state = updates_state && (argument.name().starts_with("running_") || argument.name() == "dropout_state");
    writes_.push_back(declared || collective ? Write::kAlways : state ? Write::kInTraining : Write::kNever);
  }
}

bool Facts::writes_to(size_t argument, c10::ArrayRef<c10::IValue> arguments) const {
  if (writes_[argument] == Write::kInTraining) return !training_ || arguments[*training_].toBool();
  return writes_[argument] == Write::kAlways;
}

bool Facts::repeats(c10::ArrayRef<c10::IValue> arguments, c10::Device device) const {
  const auto& context = at::globalContext();
  // Each thread has its own cache of algorithms, so autograd's would search again, and might choose another.
  if (has_outside_state_ || searches_for_algorithm(device)) return false;
  if (context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly()) return true;
  if (races_on_indices_)
    return (device.is_cpu() && at::get_num_threads() == 1) || (indices_ && are_masks(arguments[*indices_]));
  if (device.is_cpu()) return true;
  if (scans_) return c10::isIntegralType(arguments[0].toTensor().scalar_type(), /*includeBool=*/true);
  if (convolves_ && transposed_ && arguments[*transposed_].toBool()) return context.deterministicCuDNN();
  return repeats_on_accelerator_;
}

bool Facts::searches_for_algorithm(c10::Device device) const {
  const auto& context = at::globalContext();
  return convolves_ && !device.is_cpu() && context.userEnabledCuDNN() && context.benchmarkCuDNN();
}

const Facts& facts_of(const c10::OperatorHandle& op) {
  // By name, because a library that is unloaded gives its handles' addresses back.
  thread_local std::unordered_map<c10::OperatorName, Facts> known;
  // Another library's operator may be defined again, with another schema.
  if (!op.operator_name().name.starts_with("aten::") && !op.operator_name().name.starts_with("memkit::"))
    return known.insert_or_assign(op.operator_name(), Facts(op)).first->second;
  return known.try_emplace(op.operator_name(), op).first->second;
}

bool only_calls_others(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

}  // namespace memkit::ops
