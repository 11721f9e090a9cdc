#include "torch/pool/overflow.h"

#include "torch/current_stream.h"
#include "torch/meter/meter.h"
#include "torch/pinned/driver.h"
#include "torch/pool/account.h"
#include "torch/pool/addresses.h"
#include "torch/pool/exposure.h"
#include "torch/pool/scope.h"

namespace memkit::pool {
namespace {

// Each loan takes one of the process's 65,530 mappings, and time of the thread that sheds pages.
constexpr size_t kMostMappings = 1024;
// Once operands overflow, they leave this part of the room to the kernel's smaller blocks.
constexpr int64_t kLeftForBlocks = 8;

}  // namespace

void wait_for_kernels(c10::Stream stream) noexcept try {
  tiers::Transfer::end_of(stream).wait();
} catch (const std::exception&) {
  // The device has shut down, or belongs to the parent process.
}

struct Overflow::Block {
  ~Block() {
    meter::Meter::forget(stream.device(), address, home.value->nbytes);
    wait_for_kernels(stream);
  }

  tiers::Stored home;
  c10::Stream stream;
  std::unique_ptr<BorrowedPages> pages{};  // On the CPU.
  void* address = nullptr;
};

int64_t Overflow::room() const {
  return ceiling_ - account_.limit() + account_.room() + account_.evictable_block_bytes() -
         Lease::resident_bytes_of_this_thread(account_);
}

// On the CPU, a save has its own way of lending, which works on a full disk too.
bool Overflow::is_possible_for(size_t nbytes, size_t smallest) const {
  return nbytes >= smallest && !account_.is_closed() && !account_.mover().is_dry() &&
         !(account_.device().is_cpu() && AddressScope::is_saving()) && BorrowedPages::count() < kMostMappings &&
         !account_.is_capturing();
}

bool Overflow::is_needed_for(size_t nbytes, size_t smallest) const {
  return ceiling_ > 0 && account_.is_short_of(nbytes) && int64_t(nbytes) > room() && is_possible_for(nbytes, smallest);
}

void Overflow::note(size_t nbytes) {
  operators_[RunningOperator::name()] += nbytes;
  // A kernel that goes through many channels at once has a large page of each in the process, however often they are
  // handed back. Making room for those costs less than sending the block through the file does.
  const size_t in_process = std::max(nbytes / 2, std::min(nbytes, 2 * BorrowedPages::kMostResident));
  if (account_.device().is_cpu()) account_.give_way(in_process);
}

void Overflow::note_tiles(const std::string& name, size_t nbytes) {
  tiled_operators_[name] += nbytes;
  account_.note_running_short();
}

meter::Loan Overflow::lend_block(size_t nbytes) {
  // Large operands and results may leave no room even for a kernel's scratch.
  const size_t smallest = Lease::largest_of_this_thread() >= kSmallestOutside ? Cell::kSmall : kSmallestOutside;
  if (nbytes == account_.options().product_workspace || !is_needed_for(nbytes, smallest)) return {};
  const auto device = account_.device();
  auto& mover = account_.mover();
  const auto block =
      std::make_shared<Block>(mover.engine().new_home(nbytes, 0, mover.folder()), current_stream(device));
  const auto& value = *block->home.value;
  if (device.is_cpu()) {
    block->pages = std::make_unique<BorrowedPages>(value.extent, nbytes);
    block->address = block->pages->data();
  } else if (!value.bytes || !(block->address = pinned::address_on(device, value.bytes.mutable_data()))) {
    return {};
  }
  std::erase_if(blocks_, [](const auto& entry) { return entry.second.expired(); });
  blocks_[block->address] = block;
  meter::Meter::count(device, block->address, nbytes);
  mover.count_use_in_place(block->home, nbytes, /*writes=*/true);
  note(nbytes);
  return {block, block->address};
}

std::optional<tiers::Stored> Overflow::home_of(const c10::Storage& storage) const {
  const auto found = blocks_.find(block_of(storage));
  const auto block = found == blocks_.end() ? nullptr : found->second.lock();
  if (!block || block->home.value->nbytes != storage.nbytes() || (block->pages && block->pages->is_private()))
    return std::nullopt;
  return tiers::Stored{block->home.value, tiers::Transfer::end_of(current_stream(account_.device()))};
}

void Overflow::lend_operands(const Lease::Items& items) {
  if (ceiling_ == 0 || !account_.is_short_of(0)) return;
  std::map<CellPtr, bool> is_written;
  std::map<CellPtr, size_t> used;
  size_t need = 0;
  for (const auto& [cell, writes, used_bytes] : items) {
    // If its address came back only while room is made, the cell would be fetched whole.
    if (cell && cell->has_address_out()) try_to_take_address_back(cell);
    if (!cell || cell->account.get() != &account_ || cell->leases > 0 || cell->has_address_out()) continue;
    need += is_written.contains(cell) ? 0 : cell->size;
    is_written[cell] |= writes;
    used[cell] = std::min(used[cell] + std::min(used_bytes, cell->size), cell->size);
  }
  if (!is_needed_for(need)) return;
  std::vector<std::pair<CellPtr, bool>> cells(is_written.begin(), is_written.end());
  // Those that are away come first, since they need not be written out.
  std::ranges::sort(cells, std::greater(), [](const auto& entry) {
    return std::pair(entry.first->place == Cell::Place::kAbsent, entry.first->size);
  });
  const int64_t most = room() - room() / kLeftForBlocks;
  // A small operand may be read again and again, as a convolution's weight is.
  const size_t smallest = std::max<int64_t>(kSmallestOutside, most / kLeftForBlocks / std::ssize(cells));
  for (const auto& [cell, writes] : cells) {
    if (int64_t(need) <= most || cell->size < smallest || !lend_without_room(cell, writes, used[cell])) continue;
    need -= cell->size;
    note(used[cell]);
  }
}

}  // namespace memkit::pool
