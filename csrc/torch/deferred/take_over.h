// The operators on cells that are not simply run with their operands resident: they run later, or in parts, with the
// same bits. All of this needs a `pool::Lock`, and each function returns whether it has carried the call out.
#pragma once

#include "torch/pool/account.h"

namespace memkit::deferred {

// Chooses among the ways below.
bool take_over(pool::Account& account, const lazy::Call& call);

// For an operator that would overflow: what runs it in tiles, or null. In oversized.cpp.
std::function<void()> plan_tiles(pool::Account& account, const lazy::Call& call);

// Adds a pointwise operator to a batch. In defer.cpp.
bool defer(pool::Account& account, const lazy::Call& call);
// Calls an operator on lists once for each place in them. In lists.cpp.
bool split_lists(const lazy::Call& call, c10::Device device);
// Passes a matrix that does not fit through a lookup or a product. In blocks.cpp.
bool run_in_blocks(pool::Account& account, const lazy::Call& call);
// Fetches only the experts that a grouped product reads. In experts.cpp.
bool run_on_routed_experts(pool::Account& account, const lazy::Call& call);
// Gives a gradient's norm that `take_norm_ahead` has computed. Both are in norms.cpp.
bool answer_norm(pool::Account& account, const lazy::Call& call);
// For a gradient that has just been accumulated.
void take_norm_ahead(const at::Tensor& gradient);

// The most bytes that an operator in parts may take.
int64_t room_for_parts(const pool::Account& account);

}  // namespace memkit::deferred
