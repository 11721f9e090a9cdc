#include "torch/pool/pool.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>

#include <unordered_set>

#include "torch/autograd_nodes.h"
#include "torch/bindings/module.h"
#include "torch/deferred/take_over.h"
#include "torch/meter/meter.h"
#include "torch/pool/addresses.h"
#include "torch/pool/collectives.h"
#include "torch/pool/exposure.h"
#include "torch/pool/lock.h"
#include "torch/pool/process.h"
#include "torch/pool/source.h"

namespace memkit {
namespace {

using pool::Account;
using AccountPtr = std::shared_ptr<Account>;

// A method that runs under the pool's lock. It is bound without the GIL, since it may wait for a file.
template <class Result, class... Arguments>
auto locked(Result (Account::*method)(Arguments...)) {
  return [method](Account& account, Arguments... arguments) {
    pool::Lock lock;
    return (account.*method)(arguments...);
  };
}

size_t resident_bytes(const std::vector<at::Tensor>& tensors) {
  pool::Lock lock;
  std::unordered_set<pool::CellPtr> seen;
  size_t total = 0;
  for (const auto& tensor : tensors)
    if (const auto cell = pool::cell_of(tensor);
        cell && !pool::takes_room_when_used(*cell) && !cell->has_overflowed && seen.insert(cell).second)
      total += cell->size;
  return total;
}

// Ordinary lazy tensors on the host, with the values of those in the pool. On the CPU, the storages become those in
// place. Any other tensor is returned as it is.
std::vector<at::Tensor> release_lazily(std::vector<at::Tensor> tensors) {
  pool::Lock lock;
  // A full disk shows here, before anything has changed.
  for (const auto& tensor : tensors) {
    const auto cell = pool::cell_of(tensor);
    if (!cell) continue;
    pool::catch_up(*cell);
    cell->was_used = false;
    if (cell->leases == 0) cell->account->evict(cell);
    cell->buffer.home.written.wait();
  }
  std::unordered_map<pool::CellPtr, c10::Storage> copies;
  for (auto& tensor : tensors) {
    const auto cell = pool::cell_of(tensor);
    if (cell && tensor.is_cpu()) {
      cell->account->let_go_lazily(cell);
    } else if (cell && cell->place == pool::Cell::Place::kAbsent) {
      auto& copy = copies[cell];
      if (!copy) copy = c10::Storage(c10::make_intrusive<lazy::LazyStorage>(cell->buffer.home.value, nullptr));
      tensor = lazy::guarded_if_lazy(Geometry::of(tensor).over(copy));
    }
  }
  return tensors;
}

// Makes the weight's gradient a tensor that can guard a cell, unless something else refers to it. It must be out of
// `weight.grad` for the swap, and no other thread sees it gone.
bool guard_gradient(const at::Tensor& weight, py::handle gradient, py::function swap) {
  if (!weight.grad().is_same(gradient.cast<at::Tensor>())) return false;
  if (lazy::can_be_lazy(weight.grad())) return true;
  weight.mutable_grad().reset();
  auto put_back = c10::make_scope_exit([&] { weight.mutable_grad() = gradient.cast<at::Tensor>(); });
  // One reference is the Python object's, and one is that of the cast.
  if (gradient.cast<at::Tensor>().use_count() > 2) return false;
  auto twin = lazy::guarded_twin(gradient.cast<at::Tensor>());
  swap(gradient, std::move(twin));
  return true;
}

// No backward pass adds to the weight's gradient during `work`. If one is doing so now, `work` is left out.
void unless_accumulating(const at::Tensor& weight, py::function work) {
  const auto node = torch::autograd::impl::grad_accumulator(weight);
  if (!node) return void(work());
  if (std::unique_lock lock(compat::mutex_of(*node), std::try_to_lock); lock) work();
}

void bind_account(py::module_& module) {
  py::class_<Account, AccountPtr>(module, "Account", py::module_local())
      .def(py::init([](c10::Device device, int64_t budget, size_t prefetch, bool may_cache, bool owns_results,
                       bool covers_process, size_t product_workspace, std::string folder) {
             return std::make_shared<Account>(
                 device, budget, std::move(folder),
                 Account::Options{prefetch, may_cache, owns_results, covers_process, product_workspace,
                                  &deferred::take_over, &deferred::plan_tiles});
           }),
           "device"_a, py::kw_only(), "budget"_a, "prefetch"_a, "may_cache"_a, "owns_results"_a,
           "covers_process"_a = false, "product_workspace"_a, "folder"_a)
      .def("limit", &Account::limit)
      .def("target", &Account::target)
      .def("window", &Account::window)
      .def("set_limit", locked(&Account::set_limit), "limit"_a, py::kw_only(), "may_rise"_a, WithoutGil())
      .def("take_state", locked(&Account::take_state), WithoutGil())
      .def("inherit_from", locked(&Account::inherit_from), WithoutGil())
      .def("close", locked(&Account::close), WithoutGil())
      .def("moved_bytes", [](Account& account) { return account.mover().moved_bytes(); })
      .def("fetched_bytes",
           [](Account& account) { return account.mover().moved_bytes() - account.mover().stored_bytes(); })
      .def("bytes_written_to_disk", [](Account& account) { return account.mover().bytes_written_to_disk(); })
      .def("has_run_short", &Account::has_run_short)
      .def("is_dry", [](Account& account) { return account.mover().is_dry(); })
      .def("is_short_of", [](Account& account, size_t more) { return pool::Lock(), account.is_short_of(more); })
      .def(
          "set_terms",
          [](Account& account, std::string folder, int64_t ceiling) {
            pool::Lock lock;
            account.mover().set_folder(std::move(folder));
            account.overflow().set_ceiling(ceiling);
            account.has_warned = false;
          },
          py::kw_only(), "folder"_a, "ceiling"_a)
      .def("take_overflowed_operators",
           [](Account& account) { return pool::Lock(), account.overflow().take_operators(); })
      .def("take_tiled_operators",
           [](Account& account) { return pool::Lock(), account.overflow().take_tiled_operators(); })
      .def("take_peaks",
           [](Account& account) {
             const auto peaks = locked(&Account::take_peaks)(account);
             return record("Peaks")("used"_a = peaks.used, "exposed"_a = peaks.exposed, "blocks"_a = peaks.blocks);
           })
      .def("has",
           [](Account& account, const at::Tensor& tensor) {
             pool::Lock lock;
             const auto cell = pool::cell_of(tensor);
             return cell && cell->account.get() == &account;
           })
      .def("has_as_state",
           [](Account& account, const at::Tensor& tensor) {
             pool::Lock lock;
             const auto cell = pool::cell_of(tensor);
             return cell && cell->is_state() && cell->account.get() == &account;
           })
      .def(
          "take_addresses_back",
          [](Account& account) {
            pool::Lock lock;
            pool::end_addresses_of_finished_nodes();
            pool::end_leases_of_finished_collectives();
            for (const auto& cell : std::exchange(account.lingering, {})) pool::try_to_take_address_back(cell);
          },
          WithoutGil())
      .def("take_shortfall",
           [](Account& account) {
             const auto shortfall = locked(&Account::take_shortfall)(account);
             return record("Shortfall")("need"_a = shortfall.need, "operator"_a = shortfall.operator_name);
           })
      // A tensor of all the bytes of a storage that has just been read, and that nothing else will use.
      .def(
          "make_cell_of",
          [](Account& account, const at::Tensor& whole) {
            pool::Lock lock;
            // The process's account has made room already, when the memory was allocated.
            if (!account.options().covers_process) account.reserve(lazy::storage_of(whole).nbytes());
            const auto& real = lazy::storage_of(whole);
            const c10::Storage taken(c10::Storage::use_byte_size_t{}, real.nbytes(),
                                     real.set_data_ptr({nullptr, real.device()}));
            real.set_nbytes(0);
            return lazy::bytes_of(account.make_cell_of(taken));
          },
          WithoutGil());
  py::class_<pool::Claim>(module, "Claim", py::module_local()).def(py::init<AccountPtr, size_t>());
}

}  // namespace

void bind_pool(py::module_& module) {
  // Python drops a handler's arguments after the last handler has run, and any of those may have queued copies.
  py::module_::import("atexit").attr("register")(py::cpp_function([](py::handle) {}),
                                                 py::capsule(&tiers::Transfer::wait_for_queued_jobs));

  bind_account(module);
  module.def("cover_process", &pool::cover_process);
  module.def("is_in_budget_of_process", [](const at::Tensor& tensor) {
    pool::Lock lock;
    const auto cell = pool::cell_of(tensor);
    return cell && cell->account && cell->account == pool::process_account(tensor.device());
  });
  module.def("resident_bytes", &resident_bytes, WithoutGil());
  module.def("release_lazily", &release_lazily, WithoutGil());
  module.def(
      "take_norm_ahead", [](const at::Tensor& gradient) { pool::Lock(), deferred::take_norm_ahead(gradient); },
      WithoutGil());
  module.def("guard_gradient", &guard_gradient);
  module.def("unless_accumulating", &unless_accumulating);
  module.def("is_state", [](const at::Tensor& tensor) {
    const auto cell = pool::cell_of(tensor);
    return cell && cell->is_state();
  });
  module.def("is_exposed", [](const at::Tensor& tensor) {
    const auto cell = pool::cell_of(tensor);
    return cell && cell->place == pool::Cell::Place::kExposed;
  });
  // A guarded tensor of the storage's bytes, or None if the storage is not in the pool.
  module.def("bytes_in_pool", [](const c10::Storage& storage) {
    return pool::cell_of(storage) ? std::optional(lazy::bytes_of(storage)) : std::nullopt;
  });
  // Gives a storage that `Account.make_cell_of` has emptied the memory of the tensor that it made.
  module.def("share_memory_with", [](const c10::Storage& emptied, const at::Tensor& whole) {
    const auto memory = whole.storage();
    emptied.set_data_ptr_noswap(
        c10::InefficientStdFunctionContext::makeDataPtr(memory.mutable_data(), [whole](void*) {}, memory.device()));
    emptied.set_nbytes(memory.nbytes());
  });
  // What this thread computes from cells meanwhile is plain.
  module.def("with_plain_results", [](py::function work) {
    ops::IsInsideKernel unwrapped(true);
    py::object result;
    meter::Meter::leave_out(c10::kCPU, [&] { result = work(); });
    return result;
  });
  py::class_<pool::AddressScope>(module, "SavingScope", py::module_local())
      .def(py::init([] { return std::make_unique<pool::AddressScope>(pool::AddressScope::kSaving); }))
      .def("stop_collecting", &pool::AddressScope::stop_collecting)
      .def("end", &pool::AddressScope::end);
}

}  // namespace memkit
