#include "torch/deferred/batch.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <list>
#include <ranges>

#include "torch/current_stream.h"
#include "torch/deferred/streamed_cell.h"
#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/pieces/tile_loop.h"
#include "torch/pool/addresses.h"
#include "torch/pool/lease.h"
#include "torch/pool/scope.h"

namespace memkit::deferred {
namespace {

constexpr int64_t kLargestTileBytes = 32 << 20;  // Of all its tensors together.

}  // namespace

Batch::Batch(std::shared_ptr<pool::Account> owner, int64_t numel, Tails tails)
    : account(std::move(owner)),
      numel(numel),
      threads(at::get_num_threads()),
      stream(current_stream(account->device())),
      tails(tails) {}

void Batch::absorb(Batch& other) {
  tails = std::max(tails, other.tails);
  temporary_itemsize = std::max(temporary_itemsize, other.temporary_itemsize);
  std::ranges::move(std::exchange(other.steps, {}), std::back_inserter(steps));
  for (auto& member : std::exchange(other.members, {})) {
    if (member.cell) member.cell->source = shared_from_this();
    members.push_back(std::move(member));
  }
}

Batch::Member& Batch::add_member(CellPtr cell, size_t nbytes) {
  auto& member = members.emplace_back(
      Member{std::move(cell), std::make_shared<Place>(), std::make_shared<lazy::Value>(nbytes, account->device())});
  member.latest->keeper = member.place;
  return member;
}

Batch::Member& Batch::member_for(const CellPtr& cell) {
  if (cell->source) return *std::ranges::find(members, cell, &Member::cell);
  cell->source = shared_from_this();
  return add_member(cell, cell->size);
}

Batch::Member& Batch::add_plain(const at::Tensor& tensor) {
  auto& member = add_member(nullptr, tensor.nbytes());
  member.place->memory = {tensor.storage(), int64_t(tensor.storage_offset() * tensor.itemsize())};
  return member;
}

// Of the latest value of each tensor that lives. A step that writes several counts as wanted by itself.
lazy::Evaluation Batch::evaluation_of(Interval elements) const {
  std::vector<lazy::Evaluation::Wanted> results;
  auto want = [&](const lazy::ValuePtr& value) {
    results.push_back({value, value->step->target.elements(elements.first, elements.end()).footprint()});
  };
  for (const auto& member : members)
    if (member.latest->step && !(member.cell && member.cell->is_dead)) want(member.latest);
  for (const auto& value : steps)
    if (value->step && std::ranges::any_of(value->step->sources, &lazy::Source::is_written)) want(value);
  return lazy::Evaluation(results);
}

std::vector<Batch::Access> Batch::cells_used_by(const lazy::Evaluation& evaluation) const {
  std::vector<Access> used;
  for (const auto& member : members) {
    const bool reads = !evaluation.read_from(*member.place).empty(), writes = evaluation.writes_to(*member.place);
    if (member.cell && (reads || writes)) used.push_back({member, reads, writes});
  }
  return used;
}

bool Batch::needs_tiles() const {
  int64_t bytes = temporary_itemsize * numel;
  for (const auto& member : members) bytes += member.cell ? member.cell->size : 0;
  // A forked child has lost the threads, and tiles give their bits on any number.
  return bytes > room_for_parts(*account) || process != forks::process();
}

// If it fails, the steps that have not run stay in the batch, and nothing is lost.
void Batch::run() {
  ops::BareKernels bare;
  // An optimizer's first step meets them in another order than the later ones, which it has to predict all the same.
  std::ranges::stable_sort(members, {}, [](const Member& member) { return member.cell ? member.cell->key : -1; });
  const auto current = current_stream(account->device());
  // In a forked child, OpenMP would wait for ever for the threads that stayed with the parent.
  if (process != forks::process())
    for (const auto& value : steps)
      if (value->step) value->step->call.settings.threads = 1;
  if (current != stream) tiers::Transfer::end_of(stream).order_before(current);
  meter::Meter::leave_out(account->device(), [&] {
    const pool::Scope charged(account);  // For what the kernels allocate.
    auto let_go_of_memory = c10::make_scope_exit([&] {
      for (const auto& member : members)
        if (member.cell) member.place->memory = {};
    });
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

void Batch::run_or_forget_the_last_step() try { run(); } catch (...) {
  if (steps.empty() || !steps.back()->step) throw;
  for (auto& member : members)
    if (member.latest == steps.back()) member.latest = std::move(member.before_latest);
  steps.pop_back();
  std::erase_if(members, [](const Member& member) { return !member.cell; });
  throw;
}

void Batch::notice_death() {
  if (std::ranges::all_of(members, [](const Member& member) { return !member.cell || member.cell->is_dead; })) end();
}

void Batch::end() {
  steps.clear();
  for (const auto& member : std::exchange(members, {})) {
    const auto& cell = member.cell;
    if (cell) cell->source.reset();
    if (cell && cell->is_dead) account->discard(cell);
  }
}

void Batch::run_whole() {
  auto evaluation = evaluation_of({0, numel});
  const auto used = cells_used_by(evaluation);
  std::vector<CellPtr> cells;
  size_t absent = 0;
  for (const auto& access : used) {
    cells.push_back(access.member.cell);
    absent += pool::takes_room_when_used(*cells.back()) ? cells.back()->size : 0;
  }
  const auto lease = pool::Lease::without_fetching(cells);
  account->reserve(absent + temporary_itemsize * numel);
  // While this thread reads the first, the engine's thread reads the others from the far end.
  for (const auto& access : used | std::views::reverse)
    if (access.reads) account->prefetch(access.member.cell);
  for (const auto& [member, reads, writes] : used) {
    account->bring_in(member.cell, writes, /*overwrites=*/!reads);
    member.place->memory = {member.cell->buffer.resident};
  }
  evaluation.run({.settles = true});
}

void Batch::run_in_tiles() {
  const auto used = cells_used_by(evaluation_of({0, numel}));
  if (used.empty()) return run_whole();
  std::list<StreamedCell> streamed;
  std::vector<Geometry> wholes;
  pieces::Ports ports;
  int64_t element_bytes = 0;
  for (const auto& [member, reads, writes] : used) {
    ports.push_back(streamed.emplace_back(member.cell, reads, writes && !member.cell->is_dead).port(reads, writes));
    wholes.push_back(Geometry::contiguous({numel, int64_t(member.cell->size) / numel}, c10::kByte));
    element_bytes += member.cell->size / numel;
  }
  const int64_t length =
      std::min(room_for_parts(*account) / 3, kLargestTileBytes) / (element_bytes + temporary_itemsize);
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
  auto compute = [&](const split::Tile& tile, c10::ArrayRef<at::Tensor> bytes) {
    for (size_t i = 0; i < used.size(); ++i)
      used[i].member.place->memory = {bytes[i].storage(), -tile.operands[i].place.offset};
    evaluation_of(tile.intervals[0]).run({});
    for (const auto& access : used) access.member.place->memory = {};
  };
  pieces::for_each_tile(borders.size() - 1, tile_at, ports, compute);
  for (auto& cell : streamed) cell.finish();
}

}  // namespace memkit::deferred
