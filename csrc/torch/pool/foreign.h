// Kernels that are not ATen's. Each would take its tensors' addresses for as long as those live, and so pin them. Here
// it is run as an operator is, with a lease that ends when it returns. On a GPU, the cell's next copy is queued behind
// the stream that was current, so the lease lasts until that stream has passed the kernel.
//
// All of this takes the pool's lock itself.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

// Once, for good: the operators that other libraries register get leases from then on.
void install_foreign_operators();

// Calls `launch`, which hands the tensors to a kernel without the dispatcher. `library` names it in a summary.
void run_foreign_kernel(const std::string& library, const std::vector<at::Tensor>& reads,
                        const std::vector<at::Tensor>& writes, c10::function_ref<void()> launch);

// Charges `work` to the account, unless that is null. With `with_factories`, the tensors that it makes from nothing
// become cells too.
void run_in_account(std::shared_ptr<Account> owner, bool with_factories, c10::function_ref<void()> work);

// An uninitialized tensor, made without the dispatcher. It is a cell, if this thread's work has an account.
at::Tensor empty_in_account(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                            c10::Device device);

}  // namespace memkit::pool
