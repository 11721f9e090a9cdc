#include "torch/pieces/trials.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pieces/trial_numbers.h"
#include "torch/pinned/driver.h"
#include "torch/pool/lock.h"
#include "torch/pool/process.h"
#include "torch/pool/scope.h"

namespace memkit::pieces {
namespace {

using split::Split;

// A result's first so many indices along each dimension show whether it is mostly numbers.
constexpr int64_t kCorner = 8;

std::shared_ptr<pool::Account> account_on(c10::Device device) {
  return pool::Scope::is_open_on(device) ? pool::Scope::current() : pool::process_account(device);
}

void give_way(c10::Device device, size_t nbytes) {
  if (const auto account = account_on(device)) pool::Lock(), account->give_way(nbytes);
}

// While it lives, this thread's large blocks on the device are pages of a file, or pinned memory. An accelerator that
// has no budget, or no pinned memory left, gives its own.
class Borrowing final : meter::Payer, meter::BeforeHostAllocation {
 public:
  Borrowing(c10::Device device, const std::string& folder) : device_(device), folder_(folder) {}

 private:
  // A pass gives up for borrowed pages only what no plan counts on, and `borrow_pages` asks for that.
  void make_room(size_t nbytes, meter::Giving giving) override {
    if (!device_.is_cpu() || nbytes < pool::kSmallestOutside || giving == meter::Giving::kUnplanned)
      ask_outer(nbytes, giving);
  }

  meter::Loan reserve(c10::Device device, size_t nbytes) override {
    if (device != device_ || nbytes < pool::kSmallestOutside) return {};
    if (device.is_cpu()) {
      give_way(device, nbytes);
      const auto pages = tiers::Engine::borrow_pages(nbytes, 0, folder_);
      return {pages.mutable_data(), [pages](void*) {}};
    }
    const auto account = account_on(device);
    const bool may_pin = account && account->overflow().has_ceiling() && nbytes != account->options().product_workspace;
    const auto pinned = may_pin ? tiers::Engine::pinned_within_share(nbytes) : c10::Storage();
    void* address = pinned ? pinned::address_on(device, pinned.mutable_data()) : nullptr;
    if (!address) return give_way(device, nbytes), nullptr;
    return {address, [pinned, stream = current_stream(device)](void*) { pool::wait_for_kernels(stream); }};
  }

  const c10::Device device_;
  const std::string& folder_;
};

size_t start_of(const at::Tensor& tensor) {
  const size_t start = misalignment_of(lazy::storage_of(tensor)) + tensor.storage_offset() * tensor.itemsize();
  return start % lazy::alignment_on(tensor.device());
}

std::string describe(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return c10::str(c10::IValue(tensor.item()), ";");
  return c10::str(tensor.sizes(), tensor.strides(), tensor.scalar_type(), tensor.device(),
                  tensor.dim() > 0 ? start_of(tensor) : 0, ";");
}

std::string describe(const split::Tiling& tiling) {
  const auto& split = tiling.split;
  std::ostringstream text;
  ops::for_each_tensor(split.arguments, [&](const at::Tensor& tensor, ops::Position position) {
    text << position.argument << ":" << describe(tensor);
  });
  for (const auto& argument : split.arguments)
    if (!argument.isTensor() && !argument.isTensorList()) text << argument << ";";
  for (const auto& borders : tiling.borders) text << borders.size() - 1 << " of " << borders[1] << ";";
  for (size_t result : split.only_results) text << "result " << result << ";";
  return text.str();
}

at::Tensor borrow_like(const at::Tensor& tensor, const std::string& folder) {
  auto geometry = Geometry::of(tensor);
  geometry.offset = 0;
  const Borrowing outside(tensor.device(), folder);
  return geometry.over(lazy::allocate(geometry.footprint().end, tensor.device(), nullptr, start_of(tensor)));
}

at::Tensor trial_operand(const Split& split, size_t index, const std::string& folder) {
  const auto& operand = split.operands[index];
  const auto tensor = borrow_like(operand.tensor, folder), own = without_repeats(tensor);
  const Borrowing for_the_numbers(tensor.device(), folder);
  if (split.reads_each_element == Split::kOnce || c10::isIntegralType(own.scalar_type(), /*includeBool=*/true)) {
    fill_for_elements(own, split.index_bound, index);
  } else {
    fill_for_sums(own, operand.paired_dim, operand.sign, index);
  }
  if (operand.is_positive) own.abs_();
  return tensor;
}

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.scalar_type() != b.scalar_type()) return false;
  if (a.is_complex()) return have_same_bits(at::view_as_real(a), at::view_as_real(b));
  const auto size = a.itemsize();
  const auto integers = size == 1 ? c10::kByte : size == 2 ? c10::kShort : size == 4 ? c10::kInt : c10::kLong;
  return a.view(integers).equal(b.view(integers));
}

// Sums that have overflowed are alike in any order.
bool is_mostly_finite(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) tensor = tensor.narrow(dim, 0, std::min(tensor.size(dim), kCorner));
  return 2 * tensor.isfinite().sum().item<int64_t>() >= tensor.numel();
}

// Raises at the first difference, which ends the trial.
class ComparingPort final : public Port {
 public:
  explicit ComparingPort(at::Tensor whole) : whole_(std::move(whole)) {}

  void give(const Part& part, const at::Tensor& tile) override {
    TORCH_CHECK(have_same_bits(tile, part.place.over(whole_.storage())), "a tile has other bits.");
  }

 private:
  const at::Tensor whole_;
};

// Integers that no axis cuts are such things as the state of a generator that was not used.
bool is_same_uncut(const c10::IValue& of_tile, const c10::IValue& of_whole) {
  if (of_tile.isNone()) return true;
  if (!of_tile.isTensor()) return of_tile == of_whole;
  const auto &tile = of_tile.toTensor(), &whole = of_whole.toTensor();
  if (!tile.defined() || !whole.defined()) return tile.defined() == whole.defined();
  return tile.is_floating_point() ? have_same_bits(tile, whole) : tile.sizes() == whole.sizes();
}

bool tiles_match_the_whole(const split::Tiling& tiling, const std::string& folder) {
  const auto& split = tiling.split;
  std::vector<at::Tensor> of_whole, of_tiles;
  for (size_t i = 0; i < split.operands.size(); ++i) {
    of_whole.push_back(trial_operand(split, i, folder));
    of_tiles.push_back(split.operands[i].writes ? trial_operand(split, i, folder) : of_whole.back());
  }
  auto results = split.trial_call(of_whole);
  if (const Borrowing outside(split.device(), folder); true) split.op.callBoxed(results);

  auto trial = tiling;
  trial.split.arguments = split.trial_call(of_tiles);
  for (size_t i = 0; i < split.operands.size(); ++i)
    trial.split.operands[i].tensor = of_tiles[i], trial.split.operands[i].geometry.offset = 0;
  give_way(split.device(), tiling.nbytes());
  const auto uncut = run_split(trial, ports_of_tensors(trial.split), [&](size_t result, const Geometry& geometry) {
    const auto& whole = results[result].toTensor();
    TORCH_CHECK(whole.defined() && Geometry::of(whole) == split.result.value_or(geometry), "it lies otherwise.");
    TORCH_CHECK(split.reads_each_element == Split::kOnce || is_mostly_finite(whole), "the trial shows nothing.");
    return std::make_unique<ComparingPort>(whole);
  });
  for (size_t result = 0; result < uncut.size(); ++result)
    if (!is_same_uncut(uncut[result], results[result])) return false;
  const Borrowing outside(split.device(), folder);
  for (size_t i = 0; i < split.operands.size(); ++i)
    if (split.operands[i].writes && !have_same_bits(of_tiles[i], of_whole[i])) return false;
  return true;
}

}  // namespace

at::Tensor hollow(const Geometry& geometry, c10::Device device, size_t misalignment) {
  return geometry.over(
      {c10::Storage::use_byte_size_t{}, 0, c10::DataPtr(reinterpret_cast<void*>(misalignment), device)});
}

at::Tensor hollow(const at::Tensor& like) {
  return hollow(Geometry::of(like), like.device(), misalignment_of(lazy::storage_of(like)));
}

bool splits_exactly(const split::Tiling& tiling, const std::string& folder, Trial trial) {
  const auto& split = tiling.split;
  return !split.needs_proof || tiling.is_the_whole() || prove(split.op, describe(tiling), split.device(), trial, [&] {
    return tiles_match_the_whole(tiling, folder);
  });
}

bool rounds_alike(const Split& split) {
  std::ostringstream claim("in any slices;", std::ios::ate);
  for (const auto& argument : split.arguments) {
    const bool has_elements = argument.isTensor() && argument.toTensor().dim() > 0;
    claim << (has_elements          ? c10::str(argument.toTensor().scalar_type(), ";")
              : argument.isTensor() ? describe(argument.toTensor())
                                    : c10::str(argument, ";"));
  }
  return prove(split.op, c10::str(claim.str(), split.device()), split.device(), Trial::kAlways, [&] {
    constexpr int64_t kAtOnce = 4096, kAll = 1 << 16;
    for (int64_t first = 0; first <= kAll; first += kAtOnce) {
      std::vector<at::Tensor> dense, with_gaps;
      for (const auto& operand : split.operands) {
        const int64_t index = dense.size();
        const auto numbers = first < kAll ? pointwise_numbers(first + index, kAtOnce, operand.geometry.dtype)
                                          : extreme_numbers(index, kAtOnce, operand.geometry.dtype);
        dense.push_back(numbers.to(split.device()));
        // A kernel has only scalar code for elements with gaps between them.
        with_gaps.push_back(at::empty({kAtOnce, 2}, dense.back().options()).select(1, 0).copy_(dense.back()));
      }
      auto result_of = [&](c10::ArrayRef<at::Tensor> tensors) {
        auto stack = split.trial_call(tensors);
        split.op.callBoxed(stack);
        const auto result = stack[0].toTensor().contiguous();
        return result.masked_fill(result.isnan(), 1);
      };
      if (!have_same_bits(result_of(dense), result_of(with_gaps))) return false;
    }
    return true;
  });
}

}  // namespace memkit::pieces
