#include "torch/deferred/batch.h"

#include <ATen/Parallel.h>

#include <ranges>

#include "torch/current_stream.h"
#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pool/addresses.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lease.h"
#include "torch/pool/scope.h"

namespace memkit::deferred {
namespace {

constexpr int64_t kLargestTileBytes = 32 << 20;  // Of all its tensors together.

// On elements [first, first + count), which each of `bytes_of`'s storages begins with.
void run_step(const Batch::Step& step, int64_t first, int64_t count,
              c10::function_ref<c10::Storage(const CellPtr&)> bytes_of) {
  auto tensor_of = [&](const Batch::Operand& operand) {
    if (!operand.cell) return operand.plain.narrow(0, first, count);
    return Geometry::contiguous({count}, operand.dtype).over(bytes_of(operand.cell));
  };
  const auto result = step.run(tensor_of);
  if (!step.operands.back().position) tensor_of(step.operands.back()).copy_(result);
}

// Whether the batch reads the cell before it overwrites it, and whether it writes it.
std::pair<bool, bool> access_of(const Batch& batch, const CellPtr& cell) {
  bool reads = false, writes = false;
  for (const auto& step : batch.steps) {
    for (const auto& operand : step.operands) reads |= operand.cell == cell && operand.reads && !writes;
    for (const auto& operand : step.operands) writes |= operand.cell == cell && operand.writes;
  }
  return {reads, writes};
}

// What a step's kernel may allocate: a result, and a copy of an operand in another type.
size_t temporary_bytes(const Batch& batch) {
  size_t most = 0;
  for (const auto& step : batch.steps) {
    const auto has_other_type = [&](const auto& operand) { return operand.dtype != step.operands[0].dtype; };
    const int count = !step.operands.back().position + std::ranges::any_of(step.operands, has_other_type);
    for (const auto& operand : step.operands) most = std::max(most, count * c10::elementSize(operand.dtype));
  }
  return most * batch.numel;
}

}  // namespace

at::Tensor Batch::Step::run(c10::function_ref<at::Tensor(const Operand&)> tensor_of) const {
  auto stack = ops::copy_arguments(call.arguments);
  for (const auto& operand : operands)
    if (operand.position) ops::put(stack, *operand.position, tensor_of(operand));
  call.run(stack);
  at::Tensor result;
  ops::for_each_tensor(stack, [&](const at::Tensor& tensor, ops::Position) { result = tensor; });
  return result;
}

Batch::Batch(std::shared_ptr<pool::Account> owner, int64_t numel, Tails tails)
    : account(std::move(owner)),
      numel(numel),
      threads(at::get_num_threads()),
      stream(current_stream(account->device())),
      tails(tails) {}

bool Batch::needs_tiles() const {
  int64_t bytes = temporary_bytes(*this);
  for (const auto& cell : cells) bytes += cell->size;
  // A forked child has lost the threads, and tiles give their bits on any number.
  return bytes > room_for_parts(*account) || process != forks::process();
}

// If it fails, the steps that have not run stay in the batch, and nothing is lost.
void Batch::run() {
  ops::BareKernels bare;
  // An optimizer's first step meets them in another order than the later ones, which it has to predict all the same.
  std::ranges::stable_sort(cells, {}, &pool::Cell::key);
  const auto current = current_stream(account->device());
  // In a forked child, OpenMP would wait for ever for the threads that stayed with the parent.
  if (process != forks::process())
    for (auto& step : steps) step.call.settings.threads = 1;
  if (current != stream) tiers::Transfer::end_of(stream).order_before(current);
  meter::Meter::leave_out(account->device(), [&] {
    const pool::Scope charged(account);  // For what the kernels allocate.
    if (!needs_tiles()) return run_whole();
    try {
      run_in_tiles();
    } catch (const std::system_error&) {
      // Tiles need room on the disk. When that is full, saving comes before the budget.
      if (!pool::AddressScope::is_saving() || process != forks::process()) throw;
      run_whole();
    }
  });
  if (current != stream) tiers::Transfer::end_of(current).order_before(stream);
  end();
}

void Batch::notice_death() {
  if (std::ranges::all_of(cells, [](const CellPtr& cell) { return cell->is_dead; })) end();
}

void Batch::end() {
  steps.clear();
  for (const auto& cell : std::exchange(cells, {})) {
    cell->source.reset();
    if (cell->is_dead) account->discard(cell);
  }
}

void Batch::run_whole() {
  const auto lease = pool::Lease::without_fetching(cells);
  size_t absent = 0;
  for (const auto& cell : cells) absent += pool::takes_room_when_used(*cell) ? cell->size : 0;
  account->reserve(absent + temporary_bytes(*this));
  // While this thread reads the first, the engine's thread reads the others from the far end.
  for (const auto& cell : cells | std::views::reverse)
    if (access_of(*this, cell).first) account->prefetch(cell);
  for (const auto& cell : cells) {
    const auto [reads, writes] = access_of(*this, cell);
    if (reads) account->bring_in(cell, writes);
  }
  for (; !steps.empty(); steps.pop_front()) {
    const auto& step = steps.front();
    for (const auto& operand : step.operands)
      if (operand.cell)
        account->bring_in(operand.cell, operand.writes, /*overwrites=*/operand.writes && !operand.reads);
    run_step(step, 0, numel, [](const CellPtr& cell) { return cell->buffer.resident; });
  }
}

void Batch::run_in_tiles() {
  auto& mover = account->mover();
  std::vector<tiers::Stored> next_homes(cells.size());
  std::vector<Geometry> wholes;
  pieces::Ports ports;
  int64_t element_bytes = 0;
  for (const auto& cell : cells) {
    const auto [reads, writes] = access_of(*this, cell);
    auto& next_home = next_homes[ports.size()];
    account->adviser().note_use(cell);
    reads ? pool::evict_to_read_in_parts(cell) : account->evict(cell);
    if (writes && !cell->is_dead)
      next_home = mover.engine().new_home(cell->size, mover.misalignment(cell->buffer), mover.folder());
    ports.push_back(
        std::make_unique<pieces::HomePort>(*account, cell->buffer.home, reads, next_home.value ? &next_home : nullptr));
    wholes.push_back(Geometry::contiguous({numel, int64_t(cell->size) / numel}, c10::kByte));
    element_bytes += cell->size / numel;
  }
  const int64_t length =
      std::min(room_for_parts(*account) / 3, kLargestTileBytes) / (element_bytes + temporary_bytes(*this) / numel);
  const auto borders = split::flat_borders(numel, length, tails, threads);
  int64_t longest = 0;
  for (size_t index = 1; index < borders.size(); ++index)
    longest = std::max(longest, borders[index] - borders[index - 1]);
  // One tile arrives while another is computed. A third can leave meanwhile, which the account counts by itself.
  const pool::Claim room(account, 2 * longest * element_bytes);
  auto tile_at = [&](size_t index) {
    split::Tile tile{{{borders[index], borders[index + 1] - borders[index]}}, {}};
    for (const auto& whole : wholes) tile.operands.emplace_back(whole, Box{tile.intervals[0], {0, whole.sizes[1]}});
    return tile;
  };
  pieces::for_each_tile(borders.size() - 1, tile_at, ports,
                        [&](const split::Tile& tile, c10::ArrayRef<at::Tensor> bytes) {
                          auto bytes_of = [&](const CellPtr& cell) {
                            return bytes[std::ranges::find(cells, cell) - cells.begin()].storage();
                          };
                          for (const auto& step : steps)
                            run_step(step, tile.intervals[0].first, tile.intervals[0].count, bytes_of);
                        });
  for (size_t i = 0; i < cells.size(); ++i)
    if (next_homes[i].value) cells[i]->buffer.home = std::move(next_homes[i]);
  steps.clear();
}

}  // namespace memkit::deferred
