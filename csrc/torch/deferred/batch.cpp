#include "torch/deferred/batch.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "torch/current_stream.h"
#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/pool/addresses.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lease.h"
#include "torch/pool/scope.h"

namespace memkit::deferred {
namespace {

constexpr int64_t kLargestTileBytes = 32 << 20;  // Of all its tensors together.
constexpr int64_t kWidestVectorLoop = 128, kGrain = 32768;

// Elements [first, last) of `bytes_of`'s storages, which begin at element `origin`.
void run_step(const Batch::Step& step, int64_t origin, int64_t first, int64_t last,
              c10::function_ref<c10::Storage(const CellPtr&)> bytes_of) {
  auto tensor_of = [&](const Batch::Operand& operand) {
    if (!operand.cell) return operand.plain.narrow(0, first, last - first);
    return Geometry::contiguous({0}, operand.dtype)
        .elements(first - origin, last - origin)
        .over(bytes_of(operand.cell));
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
    run_step(step, 0, 0, numel, [](const CellPtr& cell) { return cell->buffer.resident; });
  }
}

// Each element must meet the code that it meets in the whole. A CPU kernel gives each thread an equal share, and ends
// each share in scalar code. So tiles are cut within those shares, in lengths that leave no other scalar code.
void Batch::run_in_tiles() {
  struct Member {
    CellPtr cell;
    int64_t itemsize;
    bool reads;
    tiers::Stored next_home{};
  };
  auto& mover = account->mover();
  const auto device = account->device();
  std::vector<Member> members;
  int64_t element_bytes = 0;
  for (const auto& cell : cells) {
    const auto [reads, writes] = access_of(*this, cell);
    auto& member = members.emplace_back(Member{cell, int64_t(cell->size) / numel, reads});
    account->adviser().note_use(cell);
    account->evict(cell);
    if (writes && !cell->is_dead)
      member.next_home = mover.engine().new_home(cell->size, mover.misalignment(cell->buffer), mover.folder());
    element_bytes += member.itemsize;
  }
  const int64_t parallel = threads * kGrain;
  int64_t length =
      std::min(room_for_parts(*account) / 2, kLargestTileBytes) / (element_bytes + temporary_bytes(*this) / numel);
  length = length >= parallel ? length / parallel * parallel
                              : std::max<int64_t>(length / kWidestVectorLoop, 1) * kWidestVectorLoop;
  const bool by_thread = tails == Tails::kAtEachThreadsEnd;
  const int64_t shares = by_thread ? std::min<int64_t>(threads, at::divup(numel, kGrain)) : 1;
  const int64_t share = at::divup(numel, shares);
  auto end_of = [&](int64_t first) { return std::min({first + length, (first / share + 1) * share, numel}); };

  // One tile arrives or leaves while the other is computed.
  const pool::Claim room(account, 2 * std::min(length, numel) * element_bytes);
  using Tile = std::vector<tiers::Buffer>;
  Tile tile, next;
  auto free = [&](Tile& buffers) {
    for (auto& buffer : buffers) mover.release(buffer);
    buffers.clear();
    mover.allow_leaving(std::max<int64_t>(account->target() - account->used() + mover.leaving_bytes(), 0));
  };
  auto free_both = c10::make_scope_exit([&] {
    free(tile);
    free(next);
  });
  auto start = [&](int64_t first) {
    for (const auto& member : members) {
      const Range part{size_t(first * member.itemsize), size_t(end_of(first) * member.itemsize)};
      const auto& home = member.reads ? member.cell->buffer.home : tiers::Stored();
      next.push_back(account->new_part(home, part, /*fetches=*/member.reads, /*urgent=*/false));
    }
  };
  start(0);
  for (int64_t first = 0, last; first < numel; first = last) {
    last = end_of(first);
    tile.swap(next);
    for (auto& buffer : tile) mover.use(buffer, current_stream(device));
    auto bytes_of = [&](const CellPtr& cell) {
      return tile[std::ranges::find(members, cell, &Member::cell) - members.begin()].resident;
    };
    for (int64_t begin = first, end; begin < last; begin = end) {
      // What is left over runs on one thread.
      const int64_t even = (last - begin) / parallel * parallel;
      end = !by_thread ? last : even ? begin + even : std::min(last, begin + kGrain - kWidestVectorLoop);
      for (const auto& step : steps) run_step(step, first, begin, end, bytes_of);
    }
    if (last < numel) start(last);
    for (size_t i = 0; i < members.size(); ++i)
      if (members[i].next_home.value) mover.write_part(tile[i], members[i].next_home, first * members[i].itemsize);
    free(tile);
  }
  for (auto& member : members)
    if (member.next_home.value) member.cell->buffer.home = std::move(member.next_home);
  steps.clear();
}

}  // namespace memkit::deferred
