#include "torch/checkpoint/traits.h"

#include <algorithm>

namespace memkit::checkpoint {
namespace {

Traits classify(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  const std::string_view name = schema.name();
  auto starts = [&](std::initializer_list<const char*> prefixes) {
    return std::ranges::any_of(
        prefixes, [&](const char* prefix) { return name.starts_with("aten::") && name.substr(6).starts_with(prefix); });
  };
  Traits traits;
  // Other libraries' operators may communicate or keep state, and so does the dropout in the vendors' RNNs.
  traits.repeatable = starts({""}) && !starts({"_cudnn_rnn", "miopen_rnn", "_cudnn_init", "from_file"}) &&
                      !op.hasTag(at::Tag::nondeterministic_bitwise);
  traits.repeatable_on_accelerator = !starts({"index_add", "index_put", "_index_put", "index_reduce", "index_copy",
                                              "scatter", "put", "cumsum", "bincount", "histc", "cudnn_convolution_t"});
  traits.random = op.hasTag(at::Tag::nondeterministic_seeded);
  traits.leaves_blank = starts({"empty", "new_empty"});
  traits.reads_no_bytes = starts({"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like",
                                  "new_empty", "new_zeros", "new_ones", "new_full"}) &&
                          !schema.is_mutable();
  traits.fills = starts({"fill_", "zero_", "copy_", "bernoulli_", "uniform_", "normal_", "exponential_", "random_"}) &&
                 name.ends_with("_") && !name.ends_with("diagonal_");
  traits.changes_shape = op.hasTag(at::Tag::inplace_view);
  traits.makes_results = std::ranges::any_of(schema.returns(), [](const auto& result) { return !result.alias_info(); });
  traits.is_view = !traits.makes_results && !schema.is_mutable() && !schema.returns().empty();
  // A dispatch mode, such as a FLOP counter, adds detaches and renames these. The plan that it measures must stay.
  traits.ignored = name == "aten::detach";
  const bool batch_norm = name == "aten::native_batch_norm" || name == "aten::_native_batch_norm_legit";
  traits.hash = std::hash<std::string>()(traits.is_view ? "view"
                                         : batch_norm   ? "batch_norm"
                                                        : schema.name() + "." + schema.overload_name());
  traits.training = schema.argumentIndexWithName("training");
  traits.generator = schema.argumentIndexWithName("generator");
  // Two families write without saying so in their schemas.
  const bool collective = name.starts_with("c10d::");
  const bool keeps_statistics = starts({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
                                        "batch_norm_gather_stats", "batch_norm_update_stats"}) &&
                                name.find("backward") == name.npos;
  for (const auto& argument : schema.arguments()) {
    const bool declared = argument.alias_info() && argument.alias_info()->isWrite();
    traits.writes.push_back(collective || (declared && !traits.changes_shape));
    traits.writes_in_training.push_back(keeps_statistics && argument.name().starts_with("running_"));
  }
  return traits;
}

}  // namespace

const Traits& traits_of(const c10::OperatorHandle& op) {
  // By name, because a library that is unloaded gives its handles' addresses back.
  thread_local std::unordered_map<c10::OperatorName, Traits> known;
  auto found = known.find(op.operator_name());
  return (found != known.end() ? found : known.emplace(op.operator_name(), classify(op)).first)->second;
}

}  // namespace memkit::checkpoint
