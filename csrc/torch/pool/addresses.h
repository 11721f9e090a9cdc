// Leases on addresses that have left the dispatcher: for NumPy, DLPack, a save, or another library's kernel.
//
// Such code never says when it is done. But it gets the address through a tensor, and plain torch too keeps the memory
// only for as long as some tensor has it. So the lease belongs to that tensor, and ends when the tensor dies: an array
// holds an alias of its own for just that reason. Until then the cell is exposed, which means that it stays and counts,
// or else it is lent from its home. A lease ends sooner where the taker is known to be done: at the end of an
// `AddressScope`, or of the autograd node during which torch's own C++ took it.
//
// Unless a comment says otherwise, the functions need a `pool::Lock`.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

struct AddressLease;

// While set, the leases that this thread takes last as long as their tensors, whatever scope or node it is in.
using LeasingForGood = ThreadFlag<struct LeasingForGoodName>;

// Gives the cell's storage an address, and the asking tensor a lease on it.
void lease_address(const CellPtr& cell, lazy::Asker asker);
// The same for a taker that knows when it is done, and may write. The lease ends with the result.
std::shared_ptr<void> lease_address_until_released(const CellPtr& cell);
// If no lease is left and no storage object has the address, the cell can move again.
void try_to_take_address_back(const CellPtr& cell);
void end_addresses_of_finished_nodes();
// Whether this thread is in a scope or a node, with which its leases will end.
bool may_have_passing_leases();

// The leases that a thread takes while this is open end with it. Those of tensors that were made meanwhile go on, since
// such a tensor may be an array's. It takes the pool's lock itself.
class AddressScope {
 public:
  enum Use {
    kAnyUse,
    // The addresses are compared and read, and never written. On a GPU they are only compared, since a save copies a
    // tensor to the host with an operator. So there each cell gets a stand-in for an address, and stays free to move.
    kSaving,
  };

  explicit AddressScope(Use use);
  AddressScope(const AddressScope&) = delete;
  ~AddressScope() { end(); }

  // This thread's later leases are not the scope's. Those that it has last until `end`, which any thread may call.
  void stop_collecting();
  void end();
  static bool is_saving();

 private:
  friend void lease_address(const CellPtr& cell, lazy::Asker asker);

  void shed_lent_pages();

  const bool is_saving_;
  const uint64_t first_new_tensor_;
  AddressScope* const outer_;
  bool is_collecting_ = true;
  std::vector<std::weak_ptr<AddressLease>> leases_;
  std::vector<std::pair<std::weak_ptr<Cell>, c10::Storage>> lent_;  // Each cell, and its pages.
  std::optional<std::jthread> shedding_;
};

}  // namespace memkit::pool
