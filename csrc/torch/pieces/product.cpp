#include "torch/pieces/product.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "torch/lazy/tensor.h"

namespace memkit::pieces {

std::optional<Product> Product::of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto& name = op.operator_name();
  std::optional<Product> product;
  if (!name.overload_name.empty()) return product;
  if (name.name == "aten::mm") product = {{}, arguments[0].toTensor(), arguments[1].toTensor()};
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
  const bool is_regular = a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) && a.is_floating_point() &&
                          a.numel() > 0 && b.numel() > 0 && is_like_a(a) && is_like_a(b) &&
                          (!bias.defined() || (is_like_a(bias) && bias.dim() == 1 && bias.size(0) == b.size(1)));
  return is_regular ? product : std::nullopt;
}

at::Tensor Product::run() const { return bias.defined() ? at::addmm(bias, a, b, beta, alpha) : at::mm(a, b); }

std::optional<split::Tiling> Product::in_blocks(Along along, const Blocks& blocks, const std::string& folder) const {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(bias.defined() ? "aten::addmm" : "aten::mm", "");
  auto splits = split::Split::of(op, bias.defined() ? ops::Arguments{bias, a, b, beta, alpha} : ops::Arguments{a, b});
  if (splits.empty()) return std::nullopt;
  auto tiling = split::Tiling::along(std::move(splits[0]), along == Along::kColumns, blocks);
  return splits_exactly(tiling, folder) ? std::optional(std::move(tiling)) : std::nullopt;
}

}  // namespace memkit::pieces
