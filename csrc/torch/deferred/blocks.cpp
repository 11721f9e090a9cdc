// An embedding or a head that is larger than the budget. A lookup fetches only its rows, and a product takes the
// matrix in blocks, if the kernel gives the same bits that way.
#include <ATen/ops/_unique.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "torch/current_stream.h"
#include "torch/deferred/take_over.h"
#include "torch/ops/dispatch_modes.h"
#include "torch/pieces/product.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pool/scope.h"
#include "torch/pool/source.h"

namespace memkit::deferred {
namespace {

constexpr int64_t kLargestBlockBytes = 4 << 20;

at::Tensor look_up(const pool::Cell& cell, const at::Tensor& table, const at::Tensor& indices) {
  auto& account = *cell.account;
  const auto device = account.device();
  std::optional<ops::WithoutDispatchModes> unseen(std::in_place);
  const auto [wanted, places] =
      at::_unique(indices.to(c10::kCPU, c10::kLong), /*sorted=*/true, /*return_inverse=*/true);
  const int64_t* rows = wanted.const_data_ptr<int64_t>();
  const int64_t count = wanted.numel(), row_bytes = table.size(1) * table.itemsize();
  TORCH_CHECK_INDEX(count == 0 || (rows[0] >= 0 && rows[count - 1] < table.size(0)), "index out of range in self");
  const auto found = at::empty({count, table.size(1)}, table.options());
  const int64_t most = std::max<int64_t>(std::min(room_for_parts(account) / 2, kLargestBlockBytes) / row_bytes, 1);
  const pool::Claim room(cell.account, std::min(most, count) * row_bytes);
  auto fetch_rows = [&](int64_t first, int64_t length) {
    const size_t begin = table.storage_offset() * table.itemsize() + rows[first] * row_bytes;
    auto part = account.new_part(cell.buffer.home, begin, length * row_bytes, /*fetches=*/true, /*urgent=*/true);
    auto free = c10::make_scope_exit([&] { account.mover().release(part); });
    account.mover().use(part, current_stream(device));
    found.narrow(0, first, length)
        .copy_(Geometry::contiguous({length, table.size(1)}, table.scalar_type()).over(part.resident));
  };
  for_each_run({rows, size_t(count)}, fetch_rows, most);
  unseen.reset();
  const auto result = at::embedding(found, places.to(device));
  return Geometry::of(result).over(result.storage());
}

// Whether the matrix is better not made resident. An account that owns results can evict them to take it whole.
bool is_too_large(const pool::Account& account, const pool::Cell& matrix, int64_t bias_bytes, bool looks_up) {
  const int64_t size = matrix.size;
  if (!account.options().owns_results) return size + bias_bytes > room_for_parts(account);
  if (looks_up)
    return size > account.limit() / 2 && (matrix.place == pool::Cell::Place::kAbsent || size > account.room());
  // A gradient will need the matrix whole in any case.
  return !c10::GradMode::is_enabled() && matrix.is_state() && size > account.limit() / 2 && account.is_short_of(0);
}

}  // namespace

bool run_in_blocks(pool::Account& account, const lazy::Call& call) {
  const auto& name = call.op.operator_name();
  const bool looks_up = name.name == "aten::embedding";
  if (!name.overload_name.empty() || (!looks_up && name.name != "aten::mm" && name.name != "aten::addmm")) return false;
  const auto matrix = looks_up ? call.operands[0].tensor : call.operands.back().tensor;
  const auto cell = pool::cell_of(matrix);
  if (!cell || cell->has_address_out() || matrix.dim() != 2 || ops::IsInsideKernel::active) return false;
  const int64_t bias_bytes = name.name == "aten::addmm" ? call.operands[0].tensor.nbytes() : 0;
  if (!is_too_large(account, *cell, bias_bytes, looks_up)) return false;
  const int64_t rows = matrix.size(!looks_up), width = matrix.size(looks_up), row_bytes = width * matrix.itemsize();
  if (matrix.stride(looks_up) != 1 || matrix.stride(!looks_up) != width) return false;
  if (looks_up && !c10::isIntegralType(call.operands[1].tensor.scalar_type(), /*includeBool=*/false)) return false;
  pool::catch_up(*cell);
  account.evict(cell);
  std::optional<pool::Scope> charged;
  if (account.options().owns_results && !pool::Scope::current()) charged.emplace(cell->account);
  if (looks_up) {
    call.run_with([&](const ops::Intercepted& below) {
      ops::InsideKernel inside;
      const auto found = look_up(*cell, matrix, call.operands[1].tensor);
      torch::jit::drop(below.stack, below.op.schema().arguments().size());
      below.stack.emplace_back(found);
    });
    return true;
  }

  const auto product = pieces::Product::of(call.op, call.arguments());
  const int64_t room = room_for_parts(account);
  const split::Blocks blocks(rows, std::min(room / 3, kLargestBlockBytes) / row_bytes);
  if (!product || 2 * blocks.largest() * row_bytes > room) return false;
  const auto tiling = product->in_blocks(pieces::Along::kColumns, blocks, account.mover().folder());
  if (!tiling) return false;
  call.run_with([&](const ops::Intercepted& below) {
    ops::InsideKernel inside;
    const pool::Claim two_blocks(cell->account, 2 * blocks.largest() * row_bytes);
    auto ports = pieces::ports_of_tensors(tiling->split);
    ports.back() = std::make_unique<pieces::HomePort>(account, cell->buffer.home, /*reads=*/true, nullptr);
    const auto result = pieces::run_split(*tiling, ports)[0];
    torch::jit::drop(below.stack, below.op.schema().arguments().size());
    below.stack.emplace_back(result);
  });
  return true;
}

}  // namespace memkit::deferred
