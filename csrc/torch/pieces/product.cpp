#include "torch/pieces/product.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "torch/lazy/tensor.h"

namespace memkit::pieces {

std::optional<Product> Product::of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto& name = op.operator_name();
  std::optional<Product> product;
  if (!name.overload_name.empty()) return product;
  if (name.name == "aten::mm" || name.name == "aten::bmm")
    product = {{}, arguments[0].toTensor(), arguments[1].toTensor()};
  if (name.name == "aten::addmm")
    product = {arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toTensor(), arguments[3].toScalar(),
               arguments[4].toScalar()};
  if (!product) return product;
  // Anything irregular is left to the kernel, which has the error for it.
  const auto& [bias, a, b, beta, alpha] = *product;
  auto is_like_a = [&](const at::Tensor& tensor) {
    return tensor.dtype() == product->a.dtype() && tensor.device() == product->a.device() &&
           lazy::is_ordinary(tensor.key_set());
  };
  const int64_t dims = name.name == "aten::bmm" ? 3 : 2;
  const bool is_regular = a.dim() == dims && b.dim() == dims && a.size(-1) == b.size(-2) && a.is_floating_point() &&
                          (dims == 2 || (a.size(0) == b.size(0) && (b.stride(0) == 0 || b.size(0) == 1))) &&
                          a.numel() > 0 && b.numel() > 0 && is_like_a(a) && is_like_a(b) &&
                          (!bias.defined() || (is_like_a(bias) && bias.dim() == 1 && bias.size(0) == b.size(1)));
  return is_regular ? product : std::nullopt;
}

at::Tensor Product::run() const {
  return bias.defined() ? at::addmm(bias, a, b, beta, alpha) : a.dim() == 3 ? at::bmm(a, b) : at::mm(a, b);
}

std::optional<split::Split> Product::as_split() const {
  const char* name = bias.defined() ? "aten::addmm" : a.dim() == 3 ? "aten::bmm" : "aten::mm";
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  auto splits = split::Split::of(op, bias.defined() ? ops::Arguments{bias, a, b, beta, alpha} : ops::Arguments{a, b});
  return splits.empty() ? std::nullopt : std::optional(std::move(splits[0]));
}

std::optional<split::Tiling> Product::in_blocks(Along along, const Blocks& blocks, const std::string& folder) const {
  auto split = as_split();
  if (!split) return std::nullopt;
  auto tiling = split::Tiling::along(std::move(*split), a.dim() - 2 + (along == Along::kColumns), blocks);
  return splits_exactly(tiling, folder) ? std::optional(std::move(tiling)) : std::nullopt;
}

// A kernel may give each matrix of a batch to one thread, so blocks that keep the whole batch are tried first.
std::optional<split::Tiling> Product::in_row_blocks(const Blocks& blocks, const std::string& folder) const {
  if (a.dim() == 2) return in_blocks(Along::kRows, blocks, folder);
  const int64_t batch = a.size(0), length = a.size(1), wanted = blocks.size(0);
  const Blocks of_each(length, wanted / batch, /*multiple=*/8);
  if (2 * batch * of_each.largest() <= 3 * blocks.largest())
    if (auto tiling = in_blocks(Along::kRows, of_each, folder)) return tiling;
  auto split = as_split();
  if (!split) return std::nullopt;
  auto tiling = split::Tiling::along(std::move(*split), 1, Blocks(length, wanted));
  tiling.borders[0] = Blocks(batch, wanted / length, /*multiple=*/1).borders();
  return splits_exactly(tiling, folder) ? std::optional(std::move(tiling)) : std::nullopt;
}

}  // namespace memkit::pieces
