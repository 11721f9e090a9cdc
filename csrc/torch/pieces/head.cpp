#include "torch/pieces/head.h"

#include "torch/dry_run/interceptor.h"
#include "torch/locks.h"
#include "torch/modes.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/pieces/matrix.h"
#include "torch/pieces/product.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pool/account.h"

namespace memkit::pieces {
namespace {

constexpr int64_t kFewestRows = 64;
// The logits, their log-softmax, and the gradients of both. A loss is computed in single precision at least.
constexpr int64_t kPlainCopies = 4, kLossItemsize = 4;
constexpr int64_t kLiveTiles = 5;

int64_t tile_bytes(const Rows& matrix) {
  const int64_t itemsize = std::max<int64_t>(c10::elementSize(matrix.dtype), kLossItemsize);
  return kLiveTiles * matrix.tiles().largest() * matrix.columns * itemsize;
}

// A CPU without instructions for a narrow type sums the product in a buffer of single precision.
int64_t summing_itemsize(const at::Tensor& operand) {
  return operand.is_cpu() && int64_t(operand.itemsize()) < kLossItemsize ? kLossItemsize : 0;
}

Geometry result_of(const at::Tensor& a, const at::Tensor& b) {
  c10::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  return Geometry::contiguous(sizes, a.scalar_type());
}

// The products and the sum of a head's backward pass.
struct Gradients {
  // All are proved in the forward pass, since in the backward pass it is too late to make room.
  bool split_exactly(const Rows& logits) const {
    const auto& folder = logits.folder;
    const auto given = hollow(result_of(a, b), a.device());
    const auto by_rows = Rows::blocks_of(logits.rows), by_columns = logits.column_blocks();
    if (of_input && !Product{{}, given, transposed(b)}.in_row_blocks(by_rows, folder)) return false;
    if (of_bias && !splits_exactly(split::Tiling::along(split_of_sum(given, {0}), 0, by_columns), folder)) return false;
    if (!of_weight) return true;
    return bool(b.stride(0) == 1 ? Product{{}, transposed(given), a}.in_blocks(Along::kRows, by_columns, folder)
                                 : Product{{}, transposed(a), given}.in_blocks(Along::kColumns, by_columns, folder));
  }

  int64_t workspace(const Logits& logits) const {
    const int64_t itemsize = a.itemsize() + summing_itemsize(a), depth = a.size(-1);
    const int64_t block_rows = Rows::blocks_of(logits.rows).largest() * (a.dim() == 3 ? 3 : 2) / 2;
    const int64_t by_rows = block_rows * (logits.columns + depth) * itemsize;
    const int64_t by_columns =
        (logits.device.is_cpu() ? 1 : 2) * logits.column_blocks().largest() * (logits.rows + depth) * itemsize;
    return std::max(by_rows + tile_bytes(logits), of_weight || of_bias ? by_columns : 0);
  }

  static at::Tensor transposed(const at::Tensor& matrix) {
    auto geometry = Geometry::of(matrix);
    for (auto* numbers : {&geometry.sizes, &geometry.strides}) std::swap(numbers->end()[-2], numbers->back());
    return geometry.over(matrix.storage());
  }

  at::Tensor a, b;  // Hollow.
  bool of_input, of_weight, of_bias;
};

class StoringPort final : public Port {
 public:
  StoringPort(Logits& logits, size_t lag) : storing_(logits.away, logits.device, lag) {}

  void give(const Part& part, const at::Tensor& rows) override {
    part.runs.for_each({0, part.nbytes()}, [&](size_t offset, size_t at, size_t size) {
      storing_.add(offset, Geometry::contiguous({0}, c10::kByte).elements(at, at + size).over(rows.storage()));
    });
  }

 private:
  Storing storing_;
};

// A repeated product holds one of these beside the block of its gradient.
Blocks small_blocks_of(int64_t rows) { return {rows, std::max<int64_t>(rows / 32, kFewestRows)}; }

// The memory that the product takes while it is repeated. None if storing its result is quicker.
std::optional<int64_t> bytes_to_repeat(const Product& product, const Rows& logits, const Heads& heads) {
  constexpr int64_t kLogitsOverOperands = 4, kHalfOverSingleFlops = 8;
  const int64_t operands = Geometry::of(product.a).footprint().size() + Geometry::of(product.b).footprint().size();
  const int64_t itemsize = product.a.itemsize(),
                flops = 2 * product.a.size(-1) * (itemsize > 2 ? kHalfOverSingleFlops : 1);
  if (product.a.dim() > 2 || flops > itemsize * heads.flops_for_a_byte || itemsize > 4 ||
      kLogitsOverOperands * operands > int64_t(logits.nbytes()) || ops::is_under_dispatch_mode())
    return std::nullopt;
  // Rows from two blocks are joined in a copy.
  return operands + (small_blocks_of(logits.rows).largest() + 2 * logits.tiles().largest()) * logits.row_bytes();
}

std::optional<int64_t> move_out(Logits& logits, const Gradients& gradients, bool is_dry) {
  ops::BareKernels bare;
  Pretending pretending(is_dry);
  if (!logits.whole.defined() || !gradients.split_exactly(logits)) return std::nullopt;
  logits.store_whole();
  logits.whole.reset();
  return gradients.workspace(logits) - tile_bytes(logits);
}

}  // namespace

Needs needs_of(const at::Tensor& tensor) {
  const auto matrix = matrix_of(tensor);
  return {matrix ? tile_bytes(*matrix) : 0};
}

std::optional<Needs> run_head(const ops::Intercepted& call, const Heads& heads, c10::function_ref<Room()> find_room) {
  if (heads.widths.empty() || ops::Substitute::insists()) return std::nullopt;
  const auto product = Product::of(call.op, ops::arguments_of(call.op, call.stack));
  if (!product || product->rows() < kFewestRows || !std::ranges::count(heads.widths, product->b.size(-1)) ||
      matrix_of(product->a) || matrix_of(product->b) || product->a.is_meta())
    return std::nullopt;
  const auto& [bias, a, b, beta, alpha] = *product;
  std::lock_guard lock(locks::residency);
  const auto logits =
      std::make_shared<Logits>(Rows{product->rows(), b.size(-1), a.scalar_type(), a.device(), heads.folder});
  const int64_t itemsize = a.itemsize(), elements = logits->rows * logits->columns, nbytes = elements * itemsize;
  const bool has_backward = c10::GradMode::is_enabled(), is_trained = has_backward && b.requires_grad();
  if (is_trained && a.dim() == 3) return std::nullopt;  // The gradient would be one matrix for each of the batch.
  const Room room = find_room();
  const int64_t left = room.now - int64_t(a.nbytes()) - (is_trained ? int64_t(b.nbytes()) : 0);
  const int64_t plain = kPlainCopies * elements * std::max(itemsize, kLossItemsize);
  // The program may hold plain logits through the whole backward pass.
  if (plain <= left && nbytes <= room.throughout) return std::nullopt;

  install_kernels();
  ops::InsideKernel inside;
  Pretending pretending(dry_run::intercepts_this_thread());
  logits->account = pool::Scope::current();
  const Gradients gradients{hollow(a), hollow(b), has_backward && a.requires_grad(), is_trained,
                            has_backward && bias.defined() && bias.requires_grad()};
  const auto blocks = Rows::blocks_of(logits->rows);
  Needs needs{tile_bytes(*logits)};
  const bool fits = nbytes <= std::min(heads.largest_whole, room.while_planning) &&
                    nbytes + std::max(needs.workspace, elements * summing_itemsize(a)) <= left;
  const bool may_split = !fits && blocks.count() > 1;
  const auto to_repeat = may_split ? bytes_to_repeat(*product, *logits, heads) : std::nullopt;
  // Half of the budget stays for what the plan keeps.
  const bool has_room = to_repeat && *to_repeat + gradients.workspace(*logits) <= std::min(left, heads.budget / 2);
  auto tiling = has_room ? product->in_row_blocks(small_blocks_of(logits->rows), heads.folder) : std::nullopt;
  const bool repeats = bool(tiling);
  if (may_split && !repeats) tiling = product->in_row_blocks(blocks, heads.folder);
  if (!tiling || !gradients.split_exactly(*logits)) {
    logits->whole = product->run();
    if (const auto& account = logits->account) {
      std::erase_if(account->last_resorts, [](const auto& earlier) { return earlier.expired(); });
      account->last_resorts.push_back(logits);
    }
    needs.held = nbytes;
    needs.move_out = [weak = std::weak_ptr(logits), gradients, is_dry = Pretending::active] {
      const auto alive = weak.lock();
      return alive ? move_out(*alive, gradients, is_dry) : std::nullopt;
    };
  } else if (repeats) {
    logits->product.emplace(std::move(*tiling), logits->row_bytes(), heads.folder);
    if (!has_backward) logits->product->rest();  // They may never be read.
    needs.workspace = gradients.workspace(*logits) + *to_repeat;
  } else {
    logits->away = logits->new_home();
    const size_t lag = has_backward * blocks.largest() * logits->columns * itemsize;
    run_split(*tiling, ports_of_tensors(tiling->split),
              [&](size_t, const Geometry&) { return std::make_unique<StoringPort>(*logits, lag); });
    needs.workspace = gradients.workspace(*logits);
  }
  const auto result = tensor_of(Matrix::of(logits), result_of(a, b));
  torch::jit::drop(call.stack, call.op.schema().arguments().size());
  call.stack.emplace_back(result);
  return needs;
}

}  // namespace memkit::pieces
