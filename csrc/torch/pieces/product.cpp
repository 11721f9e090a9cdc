#include "torch/pieces/product.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <numeric>

#include "torch/lazy/buffers.h"
#include "torch/lazy/tensor.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/pieces/proofs.h"
#include "torch/pieces/trial_numbers.h"
#include "torch/pool/account.h"
#include "torch/pool/lock.h"
#include "torch/pool/process.h"
#include "torch/tiers/engine.h"
#include "torch/writes/digest.h"

namespace memkit::pieces {
namespace {

size_t misalignment_of(const at::Tensor& tensor) {
  const auto* lazy = lazy::LazyStorage::of(tensor);
  return !tensor.is_cpu() ? 0 : lazy ? lazy->misalignment() : lazy::misalignment_of(tensor.storage());
}

std::string describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return "";
  const size_t start = misalignment_of(tensor) + tensor.storage_offset() * tensor.itemsize();
  return c10::str(tensor.sizes(), tensor.strides(), tensor.scalar_type(), tensor.device(), start % lazy::kAlignment,
                  ";");
}

at::Tensor borrow(Geometry geometry, c10::Device device, size_t misalignment, const std::string& folder) {
  geometry.offset %= lazy::kAlignment;
  const size_t nbytes = geometry.footprint().end;
  if (const auto account = pool::process_account(device)) pool::Lock(), account->give_way(nbytes);
  return geometry.over(device.is_cpu() ? tiers::Engine::borrow_pages(nbytes, misalignment, folder)
                                       : lazy::allocate(nbytes, device));
}

at::Tensor borrow_like(const at::Tensor& tensor, const std::string& folder) {
  return borrow(Geometry::of(tensor), tensor.device(), misalignment_of(tensor), folder);
}

// An expanded tensor can be written only once along each dimension that repeats.
at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (tensor.stride(dim) == 0) tensor = tensor.narrow(dim, 0, 1);
  return tensor;
}

}  // namespace

at::Tensor hollow(const Geometry& geometry, c10::Device device, size_t misalignment) {
  return geometry.over(
      {c10::Storage::use_byte_size_t{}, 0, c10::DataPtr(reinterpret_cast<void*>(misalignment), device)});
}

at::Tensor hollow(const at::Tensor& like) { return hollow(Geometry::of(like), like.device(), misalignment_of(like)); }

at::Tensor as_piece(const std::string& name, c10::function_ref<at::Tensor()> compute) {
  if (!ops::is_under_dispatch_mode() || Pretending::active) return compute();
  auto digest_of = [](const at::Tensor& piece) {
    return writes::Digest(piece.storage(), Geometry::of(piece).footprint());
  };
  const auto plain = (ops::WithoutDispatchModes(), digest_of(compute()));
  const auto piece = compute();
  ops::WithoutDispatchModes unseen;
  at::Tensor differed;
  TORCH_CHECK(Geometry::of(piece).footprint() == plain.range() && plain.matches(piece.storage(), differed) &&
                  !(differed.defined() && differed.item<bool>()),
              "memkit cannot run ", name,
              " in pieces under a dispatch mode that changes its result. Give a larger budget.");
  return piece;
}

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

Product Product::with_columns(at::Tensor block, int64_t first) const {
  return {bias.defined() ? bias.narrow(0, first, block.size(1)) : bias, a, block, beta, alpha};
}

bool Product::splits_exactly(Split split, const Blocks& blocks, bool copies_blocks, const std::string& folder) const {
  const int dim = split == Split::kColumns;
  const auto claim = c10::str("mm", dim, copies_blocks, ";", blocks.size(0), ";", describe(bias), describe(a),
                              describe(b), beta.toDouble(), ";", alpha.toDouble(), ";");
  return prove(claim, a.device(), [&] {
    const Product trial{bias.defined() ? borrow_like(bias, folder) : bias, borrow_like(a, folder),
                        borrow_like(b, folder), beta, alpha};
    if (bias.defined()) {
      const auto own = without_repeats(trial.bias);
      own.copy_(wide_numbers(own.numel(), own.scalar_type(), 0));
    }
    fill_rows_in_pairs(without_repeats(trial.a), 1);
    fill_rows_in_pairs(without_repeats(trial.b).t(), -1);
    auto whole = borrow(Geometry::contiguous({a.size(0), b.size(1)}, a.scalar_type()), a.device(), 0, folder);
    bias.defined() ? at::addmm_out(whole, trial.bias, trial.a, trial.b, beta, alpha)
                   : at::mm_out(whole, trial.a, trial.b);
    for (size_t index = 0; index < blocks.count(); ++index) {
      auto block = (dim ? trial.b : trial.a).narrow(dim, blocks.first(index), blocks.size(index));
      if (copies_blocks) block = block.clone();
      const auto part = dim ? trial.with_columns(block, blocks.first(index)) : trial.with_rows(block);
      if (!part.run().equal(whole.narrow(dim, blocks.first(index), blocks.size(index)))) return false;
    }
    return true;
  });
}

bool sum_splits_exactly(const at::Tensor& like, Split split, const Blocks& blocks, const std::string& folder) {
  const int dim = split == Split::kColumns;
  return prove(c10::str("sum", dim, ";", blocks.size(0), ";", describe(like)), like.device(), [&] {
    const auto trial = borrow_like(like, folder);
    const auto dense = trial.is_contiguous()
                           ? trial
                           : borrow(Geometry::contiguous(like.sizes(), like.scalar_type()), like.device(), 0, folder);
    const auto matrix = dense.view({-1, like.size(-1)});
    fill_rows_in_pairs(dim ? matrix.t() : matrix, -1);
    if (!dense.is_same(trial)) trial.copy_(dense);
    std::vector<int64_t> leading(like.dim() - 1);
    std::iota(leading.begin(), leading.end(), 0);
    const auto whole = (dim ? trial.sum(leading) : trial.sum(-1)).flatten();
    for (size_t index = 0; index < blocks.count(); ++index) {
      const int64_t first = blocks.first(index), size = blocks.size(index);
      if (!matrix.narrow(dim, first, size).clone().sum(1 - dim).equal(whole.narrow(0, first, size))) return false;
    }
    return true;
  });
}

}  // namespace memkit::pieces
