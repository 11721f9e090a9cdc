#include "torch/pool/account.h"

#include "core/sizes.h"
#include "torch/current_stream.h"
#include "torch/locks.h"
#include "torch/meter/device_watch.h"
#include "torch/modes.h"
#include "torch/pinned/driver.h"
#include "torch/pool/addresses.h"
#include "torch/pool/collectives.h"
#include "torch/pool/foreign.h"
#include "torch/pool/lock.h"
#include "torch/pool/process.h"
#include "torch/pool/scope.h"
#include "torch/pool/source.h"

namespace memkit::pool {
namespace {

// The arena may keep this part of the limit more, so that blocks of changing sizes mostly find warm pages.
constexpr int64_t kArenaAllowance = 10;
// The target is below the limit by one part in 32, or by 64 KiB, but never by more than one part in 8.
constexpr int64_t kHeadroom = 32, kLeastHeadroom = 64 << 10, kMostHeadroom = 8;

auto& all_accounts = *new std::vector<Account*>;

// A device's allocator reports under `locks::watchers` already.
std::unique_lock<std::mutex> lock_for_report(c10::Device device) {
  return device.is_cpu() ? std::unique_lock(locks::watchers) : std::unique_lock<std::mutex>();
}

}  // namespace

Account::Account(c10::Device device, int64_t limit, std::string folder, Options options)
    : device_(device), options_(std::move(options)), mover_(device, std::move(folder)), limit_(limit) {
  install_kernels();
  ops::install_interceptor_kernels();
  install_foreign_operators();
  Lock lock;
  options_.may_cache = options_.may_cache && !mover_.is_dry() && tiers::Engine::is_on_disk(mover_.folder());
  if (device.is_cpu() && !mover_.is_dry()) arena_.emplace(/*serves_all=*/options_.owns_results);
  if (options_.owns_results) start_counting_blocks();
  all_accounts.push_back(this);
}

void Account::start_counting_blocks() {
  if (Audit::is_on()) audit_.emplace();
  if (!device_.is_cpu() && !mover_.is_dry()) meter::hear_before_device_allocations(device_.type());
  // An allocator that reports no blocks, such as cudaMallocAsync, still gets room for each.
  counts_blocks_ = device_.is_cpu() || meter::attach_to_cuda();
  if (device_.is_cpu()) {
    meter::start_watching(*this);
  } else if (counts_blocks_) {
    meter::start_watching_requests(*this, device_);
  }
}

Account::~Account() {
  std::lock_guard lock(locks::residency);
  std::erase(all_accounts, this);
  stop_counting_blocks();
  try {
    mover_.allow_leaving(0);
  } catch (const std::exception&) {
    // The device has shut down, or belongs to the parent process.
  }
}

void Account::stop_counting_blocks() {
  if (!std::exchange(counts_blocks_, false)) return;
  if (device_.is_cpu()) {
    meter::stop_watching(*this);
  } else {
    meter::stop_watching_requests(*this);
  }
}

void Account::allocated(const void* block, size_t nbytes) {
  const bool is_charged = Scope::is_charging(*this);
  if (!is_charged && !(audit_ && allocating_thread_ == std::this_thread::get_id())) return;
  const auto lock = lock_for_report(device_);
  if (audit_) audit_->allocated(block, nbytes);
  if (!is_charged) return;
  blocks_[block] = nbytes;
  block_bytes_ += nbytes;
}

void Account::freed(const void* block, size_t nbytes) {
  const auto lock = lock_for_report(device_);
  if (audit_) audit_->freed(block);
  if (blocks_.erase(block)) block_bytes_ -= nbytes;
}

bool Account::forget_block(const void* block) {
  std::lock_guard lock(locks::watchers);
  const auto found = blocks_.find(block);
  if (found == blocks_.end()) return false;
  block_bytes_ -= found->second;
  blocks_.erase(found);
  return true;
}

bool Account::is_capturing() const { return !device_.is_cpu() && pinned::is_capturing(current_stream(device_)); }

int64_t Account::target() const {
  if (!options_.owns_results) return limit_;
  return limit_ - std::max(limit_ / kHeadroom, std::min(kLeastHeadroom, limit_ / kMostHeadroom));
}

std::vector<Account*> Account::inner_accounts() const {
  std::vector<Account*> inner;
  for (Account* other : all_accounts)
    if (options_.covers_process && !other->options_.covers_process && other->device_ == device_ && !other->is_closed_ &&
        other->mover_.is_dry() == mover_.is_dry())
      inner.push_back(other);
  return inner;
}

int64_t Account::used() const {
  int64_t total = own_bytes();
  for (const Account* inner : inner_accounts()) total += inner->own_bytes();
  return total;
}

int64_t Account::leaving_bytes() const {
  int64_t total = mover_.leaving_bytes();
  for (const Account* inner : inner_accounts()) total += inner->mover_.leaving_bytes();
  return total;
}

void Account::allow_leaving(int64_t nbytes) {
  for (Account* inner : inner_accounts()) {
    if (inner->mover_.leaving_bytes() > nbytes) inner->mover_.allow_leaving(nbytes);
    nbytes -= inner->mover_.leaving_bytes();
  }
  mover_.allow_leaving(nbytes);
}

size_t Account::counted_bytes_of(const std::shared_ptr<Evictable>& memory) const {
  const void* block = memory ? memory->idle_block() : nullptr;
  std::lock_guard lock(locks::watchers);
  const auto found = blocks_.find(block);
  return found == blocks_.end() ? 0 : found->second;
}

int64_t Account::evictable_block_bytes() const {
  int64_t total = 0;
  for (const auto& memory : last_resorts) total += counted_bytes_of(memory.lock());
  return total;
}

void Account::note_immovable_blocks() {
  peaks_.blocks = std::max(peaks_.blocks, block_bytes_ - evictable_block_bytes());
}

bool Account::evict_one() {
  if (const auto cell = adviser_.best_to_evict().cell) return evict(cell), true;
  if (std::ranges::any_of(inner_accounts(), &Account::evict_one)) return true;
  for (const auto& weak : last_resorts)
    if (const auto memory = weak.lock(); counted_bytes_of(memory) > 0) return memory->evict(), true;
  return false;
}

void Account::set_limit(int64_t limit, bool may_rise) {
  limit_ = limit;
  may_rise_ = may_rise;
  evict_for(0);
}

// Returns false if there is no room even with all evicted that can be.
bool Account::evict_for(size_t nbytes) {
  // Memory that is leaving can be had without evicting anything, by waiting for its copy.
  auto spare = [&] { return target() - (used() - leaving_bytes()) - int64_t(nbytes); };
  if (spare() < 0) {
    if (is_capturing()) return false;
    has_run_short_ = true;
    let_go_of_resized();
    end_leases_of_finished_collectives();
    for (const auto& cell : std::exchange(lingering, {})) try_to_take_address_back(cell);
    if (!may_have_passing_leases() && !has_unfinished_collectives())
      peaks_.exposed = std::max(peaks_.exposed, exposed_bytes_);
    mover_.allow_leaving(limit_);
  }
  while (spare() < 0) {
    try {
      if (!evict_one() && (used() + int64_t(nbytes) <= limit_ || !wait_for_a_collective())) break;
    } catch (const std::system_error&) {
      // When the disk is full, saving is how the user keeps the work. That comes before the budget.
      if (!AddressScope::is_saving()) throw;
      break;
    }
  }
  allow_leaving(std::max<int64_t>(spare(), 0));
  const int64_t allowance = options_.owns_results ? limit_ / kArenaAllowance : 0;
  if (arena_) arena_->expect(std::max<int64_t>(target() - used(), 0) + allowance);
  peaks_.used = std::max<int64_t>(peaks_.used, used() + nbytes);
  if (const auto outer = options_.covers_process ? nullptr : process_account(device_)) outer->reserve(nbytes);
  return spare() >= 0;
}

void Account::reserve(size_t nbytes) {
  if (is_closed_ || evict_for(nbytes)) return;
  const int64_t need = used() + nbytes;
  if (need <= limit_) return;
  if (may_rise_) {
    limit_ = need;
  } else if (need > shortfall_.need && !AddressScope::is_saving()) {
    note_shortfall(need);
  }
}

void Account::give_way(size_t nbytes) {
  const auto peaks = peaks_;
  evict_for(nbytes);
  peaks_ = peaks;
  if (arena_) arena_->expect(std::max<int64_t>(target() - used() - int64_t(nbytes), 0));
}

// A model's owner hears of it between two calls of the model. For the process, there is no such moment.
void Account::note_shortfall(int64_t need) {
  shortfall_ = {need, RunningOperator::name()};
  if (options_.covers_process && !std::exchange(has_warned, true))
    TORCH_WARN("torch-memkit goes over the budget of ", readable_size(limit_), " on ", device_, ": ",
               shortfall_.operator_name.empty() ? "the program" : shortfall_.operator_name, " needs ",
               readable_size(need),
               " at once, with the tensors that cannot move. Those are arrays, sparse tensors, bare storages, and "
               "tensors whose addresses other code has. Raise the budget to that size, or drop them sooner.");
}

bool Account::reserve_block(size_t nbytes) {
  if (nbytes != options_.product_workspace || may_rise_ || !RunningOperator::may_multiply_matrices()) {
    reserve(nbytes);
    return true;
  }
  int64_t leased = 0;
  for (const auto& cell : adviser_.resident_cells()) leased += cell->leases > 0 ? cell->size : 0;
  return leased + int64_t(nbytes) <= room() && evict_for(nbytes);
}

void Account::audit() const {
  if (!audit_ || !counts_blocks_) return;
  std::vector<c10::Storage> memory;
  int64_t resident = 0;
  for (const auto& cell : adviser_.resident_cells()) {
    memory.push_back(cell->buffer.resident);
    resident += cell->size;
  }
  mover_.for_each_leaving([&](const c10::Storage& bytes) { memory.push_back(bytes); });
  TORCH_CHECK(resident + exposed_bytes_ == cell_bytes_, "the pool counts ", cell_bytes_ - exposed_bytes_,
              " resident bytes, and its cells have ", resident, ".");
  std::lock_guard lock(locks::watchers);
  audit_->check(block_bytes_, memory);
}

Claim::Claim(std::shared_ptr<Account> account, size_t nbytes) : account_(std::move(account)), nbytes_(nbytes) {
  Lock lock;
  account_->reserve(nbytes);
  account_->claimed_bytes_ += nbytes;
}

Claim::~Claim() {
  Lock lock;
  account_->claimed_bytes_ -= nbytes_;
}

}  // namespace memkit::pool
