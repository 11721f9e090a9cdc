// An account is one budget in the pool of a device: a limit, and the count of all the bytes that take from it.
//
// Four kinds of bytes count: the cells that are resident or exposed; the blocks that kernels have allocated under a
// `Scope` and that are no cells, such as workspace; claims; and evicted memory whose copy is still running. Before any
// of them grows, `reserve` evicts the cells that the adviser names. If even that is not enough, the work goes on, and
// the account notes the shortfall, so that its owner can name the budget that would have been enough.
//
// The process's account (`process.h`) also counts the other accounts of its device, and can evict their cells.
//
//   account.cpp  counting, and making room
//   moves.cpp    fetching and evicting cells
//   members.cpp  how cells join the account, and how they leave it
//
// Unless a comment says otherwise, every method needs a `pool::Lock`.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "torch/lazy/call.h"
#include "torch/meter/host_watch.h"
#include "torch/pool/adviser.h"
#include "torch/pool/audit.h"
#include "torch/pool/overflow.h"

namespace memkit::pool {

// The most that any work has needed at once, with all else evicted, of the work that did not fit the limit.
struct Shortfall {
  int64_t need = 0;
  std::string operator_name{};  // Empty if the memory was taken outside any operator.
};

// What an account has counted at the most.
struct Peaks {
  int64_t used = 0;
  int64_t exposed = 0;  // While it had to make room.
  int64_t blocks = 0;   // Between two operators.
};

class Account final : public std::enable_shared_from_this<Account>, meter::BlockWatcher {
 public:
  struct Options {
    size_t prefetch;  // How many cells of state are fetched ahead, at the least.
    bool may_cache;   // Weights that are read again and again are copied to a scratch file, to be mapped from there.
    // Whether all that is computed from its cells belongs to it. If not, it has only the cells that it is given, and an
    // operator whose cells do not fit is an error.
    bool owns_results;
    bool covers_process;
    size_t product_workspace;  // What cuBLAS takes in each product. If the limit has no room for it, it stays outside.
    // May carry out an operator on its cells later, or in parts, and return true.
    bool (*take_over)(Account&, const lazy::Call&);
    // For an operator that has no room: what carries it out in tiles, or null. That must be called without the lock.
    std::function<void()> (*plan_tiles)(Account&, const lazy::Call&);
  };

  // Takes the lock itself.
  Account(c10::Device device, int64_t limit, std::string folder, Options options);
  ~Account();

  c10::Device device() const { return device_; }
  const Options& options() const { return options_; }
  tiers::Mover& mover() { return mover_; }
  const tiers::Mover& mover() const { return mover_; }
  Adviser& adviser() { return adviser_; }
  Overflow& overflow() { return overflow_; }
  // Whether this thread's work on the device goes into a CUDA graph. Nothing moves meanwhile, and no cell is made.
  bool is_capturing() const;

  // account.cpp

  int64_t limit() const { return limit_; }
  // The account evicts to keep a little below its limit, which leaves room for inputs and the allocator's rounding.
  int64_t target() const;
  // With `may_rise`, the limit rises to whatever the work needs, and there is no shortfall.
  void set_limit(int64_t limit, bool may_rise);
  int64_t used() const;
  // What would be free if every cell that can move were evicted.
  int64_t room() const { return target() - exposed_bytes_ - block_bytes_ - claimed_bytes_; }
  // Whether some cell would have to be absent if `more` bytes were added.
  bool is_short_of(size_t more) const {
    return all_cell_bytes_ + block_bytes_ + claimed_bytes_ + int64_t(more) > target();
  }
  // Whether it has ever had to make room, or to split an operator.
  bool has_run_short() const { return has_run_short_; }
  void note_running_short() { has_run_short_ = true; }
  // Of the blocks, those that belong to the `last_resorts`.
  int64_t evictable_block_bytes() const;
  int64_t exposed_bytes() const { return exposed_bytes_; }
  // Evicts until `nbytes` more fit, or notes a shortfall. Raises if a tier has no room, and then nothing is lost.
  void reserve(size_t nbytes);
  // The same, for a block that a kernel is about to allocate. Returns whether the block is to be counted.
  bool reserve_block(size_t nbytes);
  // For a block that is counted in another way from now on. Returns whether it was counted.
  bool forget_block(const void* block);
  // Evicts what it can for memory that it does not count, such as a proof's.
  void give_way(size_t nbytes);
  Shortfall take_shortfall() { return std::exchange(shortfall_, {}); }
  Peaks take_peaks() { return std::exchange(peaks_, {used()}); }
  // Between two operators.
  void note_immovable_blocks();
  // Raises if the count differs from what the allocator has reported. It does nothing unless audits are on.
  void audit() const;

  // moves.cpp

  // Makes the cell resident for the current stream, and gives its storage the address. There must be room for it.
  // With `overwrites`, its old bytes are not fetched.
  void bring_in(const CellPtr& cell, bool writes, bool overwrites = false);
  void evict(CellPtr cell);
  // The bytes that it keeps on their way in, and as many on their way out, while state does not fit.
  int64_t window() const;
  // Starts fetching the state that will be used next, as far as that pushes out only what is needed later.
  void prefetch();
  // Starts fetching one cell.
  void prefetch(const CellPtr& cell);
  // The same for an absent one that has room already.
  void start_fetching(const CellPtr& cell) { place(cell, /*urgent=*/false, /*overwrites=*/false); }
  // Memory for a part of a home, for which the caller has a claim. With `fetches`, it is filled from the home.
  tiers::Buffer new_part(const tiers::Stored& home, const Runs& runs, size_t nbytes, bool fetches, bool urgent);
  // Changes the cell's place, and the count with it.
  void set_place(const CellPtr& cell, Cell::Place place);

  // members.cpp

  // A storage whose cell is absent. With no home, a source has to give it a value.
  c10::Storage new_storage(size_t nbytes, tiers::Stored home = {}, size_t misalignment = 0);
  // A storage with the bytes of `real`. On this device it takes that memory over, so nothing else may use `real` later.
  c10::Storage make_cell_of(const c10::Storage& real);
  // Makes a cell of a storage that has another provider and no bytes. It takes over `real`, which has its size.
  void adopt(lazy::LazyStorage& storage, const c10::Storage& real);
  // A tensor like `result` over a cell, if the operator has made a storage for it alone. Otherwise `result` itself.
  at::Tensor make_cell_of_result(at::Tensor result);
  // Makes state of the tensors, and returns them over their cells. A cell of another account changes accounts, and a
  // lazy storage on this device becomes a cell in place. For any other, the caller must rebind all that see its memory.
  std::vector<at::Tensor> take_state(const std::vector<at::Tensor>& tensors, const std::vector<int64_t>& keys);
  // Takes all cells of an account on the same device, as they are.
  void inherit_from(Account& earlier);
  // Gives the cell's storage its bytes for good, outside any budget.
  void let_go(const CellPtr& cell);
  // Gives the cell's storage, which is on the CPU, its home as a recipe.
  void let_go_lazily(const CellPtr& cell);
  void notice_death(const CellPtr& cell);
  // Drops the bytes of a cell that has died or left, unless a source still needs them.
  void discard(const CellPtr& cell);
  // Ends the budget. Nothing moves now: each cell leaves the pool when it is next used.
  void close();
  bool is_closed() const { return is_closed_; }

  // The cells whose address leases have ended, while some storage object may still have the address.
  std::vector<CellPtr> lingering;
  std::vector<std::weak_ptr<Evictable>> last_resorts;
  std::shared_ptr<const ops::CapturedCall> norm_call;  // The latest that has asked for a gradient's norm.
  bool has_warned = false;

 private:
  friend class Claim;

  void allocated(const void* block, size_t nbytes) override;
  void freed(const void* block, size_t nbytes) override;
  void start_counting_blocks();
  void stop_counting_blocks();
  int64_t own_bytes() const { return cell_bytes_ + block_bytes_ + claimed_bytes_ + mover_.leaving_bytes(); }
  std::vector<Account*> inner_accounts() const;
  // These include the inner accounts.
  int64_t leaving_bytes() const;
  void allow_leaving(int64_t nbytes);
  size_t counted_bytes_of(const std::shared_ptr<Evictable>& memory) const;
  bool evict_one();
  bool evict_for(size_t nbytes);
  void note_shortfall(int64_t need);
  void place(const CellPtr& cell, bool urgent, bool overwrites);
  void allocate(tiers::Buffer& buffer, size_t nbytes, const Runs& runs = {});
  bool could_have_quicker_home(const Cell& cell) const;
  void demote_cold_homes();
  void write_behind(int64_t least_distance);
  void release_memory(const CellPtr& cell);
  CellPtr add_cell(const c10::Storage& storage, tiers::Buffer buffer);
  void add_cell_over(const c10::Storage& storage, const c10::Storage& real);
  void take_from_other_account(const CellPtr& cell);
  void let_go_of_resized();
  void remove(const CellPtr& cell);

  const c10::Device device_;
  Options options_;
  tiers::Mover mover_;
  Adviser adviser_;
  Overflow overflow_{*this};
  std::optional<meter::ArenaUse> arena_;
  std::optional<Audit> audit_;
  std::atomic<std::thread::id> allocating_thread_;  // For the audit: the thread that is allocating a cell's memory.
  int64_t limit_;
  int64_t prefetched_at_ = -1, demoted_at_ = 0;  // In the adviser's time.
  int64_t lacking_pinned_bytes_ = 0;             // Of the state that has left for a file since then.
  bool may_rise_ = false, is_closed_ = false, counts_blocks_ = false, has_run_short_ = false;
  Shortfall shortfall_;
  Peaks peaks_;
  ska::flat_hash_set<CellPtr> cells_;  // Until their storages die.
  int64_t all_cell_bytes_ = 0;         // Of those, wherever they are.
  int64_t cell_bytes_ = 0;             // Resident or exposed.
  ska::flat_hash_set<CellPtr> exposed_;
  int64_t exposed_bytes_ = 0, claimed_bytes_ = 0;
  std::atomic<int64_t> block_bytes_ = 0;
  ska::flat_hash_map<const void*, size_t> blocks_;  // Under `locks::watchers`.
};

// While it lives, the account counts memory that is neither a cell nor a block that it has seen being allocated: the
// tiles of an operator in parts, or tensors that cannot move. It takes the lock itself.
class Claim {
 public:
  Claim(std::shared_ptr<Account> account, size_t nbytes);
  Claim(const Claim&) = delete;
  ~Claim();

 private:
  const std::shared_ptr<Account> account_;
  const size_t nbytes_;
};

}  // namespace memkit::pool
