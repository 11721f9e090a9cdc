// The rules of convolutions, pooling and upsampling.
#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "torch/split/draft.h"

namespace memkit::split {
namespace {

constexpr int64_t kChannelBlock = 16;

// A convolution along one of its spatial dimensions.
struct Window {
  Window(const Draft& draft, int64_t dim) : length(draft.size("input", dim)) {
    auto along = [&](const char* name) {
      const auto values = draft.argument(name).toDimVector();
      return values.empty() ? 0 : values[std::min<size_t>(dim - 2, values.size() - 1)];
    };
    stride = std::max<int64_t>(along("stride"), 1), padding = along("padding");
    extent = along("dilation") * (draft.size("weight", dim) - 1) + 1;
    outputs = draft.argument("transposed").toBool()
                  ? (length - 1) * stride - 2 * padding + extent + along("output_padding")
                  : outputs_of(length);
  }

  int64_t outputs_of(int64_t inputs) const { return (inputs + 2 * padding - extent) / stride + 1; }

  int64_t length, stride, padding, extent, outputs;
};

// With cuDNN's search, the kernel that runs is a matter of timing, which no proof covers.
bool can_be_split(const Draft& draft) {
  return draft.dims_of("input") >= 3 && draft.dims_of("input") == draft.dims_of("weight") &&
         (draft.device().is_cpu() || !at::globalContext().benchmarkCuDNN());
}

// A CPU has kernels of its own for grouped convolutions that need no gradient, and a tile never does: for volumes, and
// on ARM for pictures too.
bool may_choose_by_gradients(const Draft& draft) {
  const bool is_x86 = at::globalContext().hasMKL();
  return draft.device().is_cpu() && draft.argument("groups").toInt() != 1 && (draft.dims_of("input") == 5 || !is_x86) &&
         std::ranges::any_of(draft.operands, [](const Operand& each) { return each.tensor.requires_grad(); });
}

void price_as_convolution(Draft& draft, int64_t result_bytes) {
  draft.result_bytes = result_bytes, draft.reads_each_element = Split::kOften;
  draft.workspace_factor = 1;  // The libraries copy operands into layouts of their own.
}

// A strip keeps the whole's padding, and begins early enough that the outputs which read it can be dropped.
void add_strips(Draft& draft, int64_t dim) {
  const Window window(draft, dim);
  if (window.padding >= window.extent) return;
  auto margin = [=](Interval interval) { return std::min(interval.first, at::divup(window.padding, window.stride)); };
  auto& axis = draft.add_axis(window.outputs, 1, {}, {{0, dim}});
  axis.margin = margin;
  axis.reach = [=, input = *draft.operand_named("input")](Interval interval, std::vector<Box>& boxes) {
    const int64_t first = (interval.first - margin(interval)) * window.stride;
    const int64_t end = std::min((interval.end() - 1) * window.stride - window.padding + window.extent, window.length);
    boxes[input][dim] = {first, end - first};
  };
}

// For the input's gradient, a strip has all the outputs that have read its wanted rows.
void add_gradient_strips(Draft& draft, int64_t dim) {
  const Window window(draft, dim);
  if (window.padding >= window.extent || draft.size("grad_output", dim) != window.outputs) return;
  const int64_t halo = at::divup(window.extent - 1, window.stride) * window.stride;
  auto margin = [=](Interval interval) { return std::min(interval.first, halo); };
  auto& axis = draft.add_axis(window.length, window.stride, {}, {{0, dim}});
  axis.margin = margin;
  axis.reach = [=, input = *draft.operand_named("input"), given = *draft.operand_named("grad_output")](
                   Interval interval, std::vector<Box>& boxes) {
    const int64_t first = interval.first - margin(interval),
                  end = std::min(interval.end() + window.extent - 1, window.length);
    boxes[input][dim] = {first, end - first};
    boxes[given][dim] = {first / window.stride, window.outputs_of(end - first)};
  };
}

// The last spatial dimension of a picture stays whole, so that rows are long runs.
int64_t end_of_strip_dims(const Draft& draft) {
  return draft.argument("transposed").toBool() ? 2 : std::max<int64_t>(draft.dims_of("input") - 1, 3);
}

}  // namespace

Drafts convolution(Draft draft) {
  if (!can_be_split(draft) || may_choose_by_gradients(draft)) return {};
  const bool is_transposed = draft.argument("transposed").toBool();
  const int64_t groups = draft.argument("groups").toInt(), batch = draft.size("input", 0);
  const int64_t channels = draft.size("weight", is_transposed) * (is_transposed ? groups : 1);
  draft.add_axis(batch, 1, {{"input", 0}}, {{0, 0}});
  for (int64_t dim = 2; dim < end_of_strip_dims(draft); ++dim) add_strips(draft, dim);
  if (groups == 1) {
    draft.add_axis(channels, kChannelBlock, {{"weight", is_transposed}, {"bias", 0}}, {{0, 1}});
    draft.pair({{"input", 1}}, {"weight", !is_transposed});
  }
  int64_t elements = batch * channels;
  for (int64_t dim = 2; dim < draft.dims_of("input"); ++dim) elements *= Window(draft, dim).outputs;
  price_as_convolution(draft, elements * draft.itemsize());
  return {std::move(draft)};
}

// That of the input by batch and in strips, and those of the weight and the bias by channels.
Drafts convolution_gradients(Draft draft) {
  if (!can_be_split(draft) || draft.dims_of("grad_output") != draft.dims_of("input")) return {};
  const bool is_transposed = draft.argument("transposed").toBool(), has_groups = draft.argument("groups").toInt() != 1;
  Drafts drafts;
  if (draft.wants(0)) {
    auto& of_input = drafts.emplace_back(draft);
    of_input.only_results = {0};
    of_input.ignore_values_of("input");
    of_input.add_axis(draft.size("input", 0), 1, {{"grad_output", 0}, {"input", 0}}, {{0, 0}});
    for (int64_t dim = 2; dim < end_of_strip_dims(draft); ++dim) add_gradient_strips(of_input, dim);
    if (!has_groups) of_input.pair({{"grad_output", 1}}, {"weight", is_transposed});
    price_as_convolution(of_input, draft.argument("input").toTensor().nbytes());
  }
  for (size_t result : {1, 2})
    if (draft.wants(result)) draft.only_results.push_back(result);
  if (draft.only_results.empty()) return drafts;
  if (has_groups) return {};
  draft.ignore_values_of("weight");
  draft
      .add_axis(draft.size("grad_output", 1), kChannelBlock, {{"grad_output", 1}, {"weight", is_transposed}},
                {{1, is_transposed}, {2, 0}})
      .rewrite = [place = draft.index_of("bias_sizes")](Interval interval, ops::Arguments& call) {
    if (!call[place].isNone() && call[place].toListRef().size() == 1) call[place].toList().set(0, interval.count);
  };
  draft.add_axis(draft.size("input", 1), kChannelBlock, {{"input", 1}, {"weight", !is_transposed}},
                 {{1, !is_transposed}});
  draft.pair({{"input", 0}}, {"grad_output", 0});
  price_as_convolution(draft, draft.argument("weight").toTensor().nbytes());
  drafts.push_back(std::move(draft));
  return drafts;
}

// Each channel of each sample is computed by itself. The operator's name says how many dimensions a channel has.
Drafts planes(Draft draft) {
  const auto& name = draft.op.operator_name().name;
  const int64_t spatial = name.find("1d") != name.npos ? 1 : name.find("2d") != name.npos ? 2 : 3;
  const auto sizes = draft.operands[0].geometry.sizes;
  const int64_t leading = sizes.size() - spatial;
  if (leading < 1) return {};
  for (int64_t dim = 0; dim < leading; ++dim) {
    auto& axis = draft.add_common_axis(sizes[dim], dim, dim);
    if (draft.has("input_size") && draft.argument("input_size").toListRef().size() == sizes.size())
      axis.rewrite = [dim, place = draft.index_of("input_size")](Interval interval, ops::Arguments& call) {
        call[place].toList().set(dim, interval.count);
      };
  }
  auto product_of = [&](const char* argument) {
    return c10::multiply_integers(draft.argument(argument).toDimVector());
  };
  const int64_t count = c10::multiply_integers(c10::IntArrayRef(sizes).slice(0, leading));
  const bool is_backward = draft.has("grad_output");
  int64_t elements = draft.operands[is_backward && draft.operands.size() > 1].geometry.numel();
  if (draft.has("input_size")) {
    elements = product_of("input_size");
  } else if (draft.has("output_size")) {
    elements = count * product_of("output_size");
  } else if (draft.has("stride") && !is_backward) {
    elements /=
        std::max<int64_t>(product_of(draft.argument("stride").toListRef().empty() ? "kernel_size" : "stride"), 1);
  }
  const int64_t of_indices = (draft.op.schema().returns().size() - 1) * sizeof(int64_t);
  draft.result_bytes = elements * (draft.itemsize() + of_indices);
  if (is_backward) draft.index_bound = elements / count;
  return {std::move(draft)};
}

}  // namespace memkit::split
