// The budget of the whole process: on each device, one account that has all the tensors which no other account has.
//
// A model's account spreads from its cells. This one cannot, since a tensor may come from nowhere on any thread. So it
// stands at the last stop before the kernels, and opens a scope for each operator that has none. Memory that is taken
// outside any operator, as for a bare storage, gets room and is counted, though it cannot move.
#pragma once

#include <functional>

#include "torch/pool/cell.h"

namespace memkit::pool {

using AccountFinder = std::function<std::shared_ptr<Account>(c10::Device)>;

// `find` is asked once for each device that is not among the `known`, when an operator first runs there, so that no GPU
// is touched before the program touches it. It may answer null. With no finder, the budget ends. Needs the GIL.
void cover_process(const std::vector<std::shared_ptr<Account>>& known, AccountFinder find);

// Null if there is none, or none yet. A forked child has none, and a dry run has only one that was made inside it.
std::shared_ptr<Account> process_account(c10::Device device);

}  // namespace memkit::pool
