// The rules of matrix products and of attention.
#include "torch/split/draft.h"

namespace memkit::split {
namespace {

constexpr int64_t kBlock = 32;

}  // namespace

// By batch if it has one, by rows, and by columns, in this order of the axes.
Drafts product(Draft draft) {
  const auto& names = draft.op.schema().arguments();
  const bool has_bias = draft.has("beta");
  const char *bias = has_bias ? "self" : "", *a = names[has_bias].name().c_str(),
             *b = names[has_bias + 1].name().c_str();
  const int64_t dims = draft.dims_of(a), rows = draft.size(a, -2), columns = draft.size(b, -1);
  if (dims < 2 || dims > 3 || draft.dims_of(b) != dims || !c10::isFloatingType(draft.operands[0].geometry.dtype))
    return {};
  const int64_t batch = dims == 3 ? draft.size(a, 0) : 1;
  if (dims == 3) draft.add_axis(batch, 1, {{bias, -3}, {a, 0}, {b, 0}}, {{0, 0}});
  draft.add_axis(rows, kBlock, {{bias, -2}, {a, -2}}, {{0, dims - 2}});
  draft.add_axis(columns, kBlock, {{bias, -1}, {b, -1}}, {{0, dims - 1}});
  draft.pair({{a, -1}}, {b, -2});
  draft.result_bytes = draft.op.schema().is_mutable() ? 0 : batch * rows * columns * draft.itemsize();
  // A CPU without instructions for a narrow type sums the product in single precision.
  draft.workspace_factor = draft.device().is_cpu() && draft.itemsize() < 4;
  draft.reads_each_element = Split::kOften;
  return {std::move(draft)};
}

// By batch and by head, forward and backward. Where no query's place counts, the forward pass goes by queries too.
Drafts attention(Draft draft) {
  const int64_t heads = draft.size("query", 1), groups = draft.size("key", 1), queries = draft.size("query", 2);
  if (draft.dims_of("query") != 4 || groups == 0 || heads % groups || draft.argument("dropout_p").toDouble() != 0 ||
      (draft.has("return_debug_mask") && draft.argument("return_debug_mask").toBool()) ||
      (draft.has("grad_input_mask") && draft.argument("grad_input_mask").toBoolList().get(3)))
    return {};
  const bool is_backward = draft.has("logsumexp");
  auto add_axis = [&](int64_t length, int64_t dim, int64_t scale) {
    auto results = is_backward ? std::vector<Cut>{{0, dim, scale}, {1, dim}, {2, dim}}
                               : std::vector<Cut>{{0, dim, scale}, {1, dim, scale}};
    draft.add_axis(length, 1,
                   {{"query", dim, scale},
                    {"key", dim},
                    {"value", dim},
                    {"out", dim, scale},
                    {"logsumexp", dim, scale},
                    {"grad_out", dim, scale},
                    {"grad_out_", dim, scale},
                    {"attn_mask", dim - 4, scale},
                    {"attn_bias", dim - 4, scale}},
                   std::move(results));
  };
  add_axis(draft.size("query", 0), 0, 1);
  add_axis(groups, 1, heads / groups);
  const bool is_causal = draft.argument("is_causal").toBool();
  // The kernel chooses its blocks by the count of the queries, up to this many.
  constexpr int64_t kFewestQueries = 1024;
  if (!is_backward && !is_causal && !draft.has("return_debug_mask"))
    draft.add_axis(queries, kFewestQueries, {{"query", 2}, {"attn_mask", -2}, {"attn_bias", -2}}, {{0, 2}, {1, 2}});
  if (!is_backward && !is_causal) draft.pair({{"key", 2}}, {"value", 2});
  auto bytes_of = [&](const char* name) { return int64_t(draft.argument(name).toTensor().nbytes()); };
  draft.result_bytes = bytes_of("query") + (is_backward ? bytes_of("key") + bytes_of("value") : 0);
  draft.reads_each_element = Split::kOften;
  if (is_backward) draft.keep_threads_busy();
  return {std::move(draft)};
}

}  // namespace memkit::split
