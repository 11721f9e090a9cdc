// A collective goes on after its operator has returned, on a thread or a stream of its own. So its operands' addresses
// are leased until its work says that it has finished. The pool never waits long for that: a rank that waited for room
// while another waited for its next collective would hang.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

// Calls `start`, which runs the operator of `torch.distributed` on `stack`. It takes the pool's lock itself.
void run_collective(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::function_ref<void()> start);

// Whether it is a collective that asks for the cell's address, which it has leased already. It takes no lock.
bool is_asked_by_collective(const Cell& cell);

// These need a `pool::Lock`.
bool has_unfinished_collectives();
void end_leases_of_finished_collectives();
// For an account that has nothing else to evict. Returns whether one has finished within a moment.
bool wait_for_a_collective();

}  // namespace memkit::pool
