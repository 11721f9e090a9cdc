#include "torch/pool/foreign.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "torch/bindings/module.h"
#include "torch/lazy/dispatch.h"
#include "torch/pool/addresses.h"
#include "torch/pool/pool.h"

namespace memkit {
namespace {

using Tensors = std::vector<at::Tensor>;

// Calls `work` inside `around`, and returns its result.
py::object result_of(const py::function& work, auto around) {
  py::object result;
  around([&] { result = work(); });
  return result;
}

// As Inductor's function of that name, but the result guards the storage.
at::Tensor reinterpret(const at::Tensor& tensor, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides,
                       int64_t more_offset) {
  auto geometry = Geometry::of(tensor);
  geometry.sizes = sizes;
  geometry.strides = strides;
  geometry.offset += more_offset;
  c10::InferenceMode like_the_tensor(tensor.is_inference());
  return lazy::guarded_if_lazy(geometry.over(lazy::storage_of(tensor)));
}

}  // namespace

void bind_foreign(py::module_& module) {
  module.def("run_foreign_kernel", [](std::string library, Tensors reads, Tensors writes, py::function launch) {
    return result_of(launch, [&](auto call) { pool::run_foreign_kernel(library, reads, writes, call); });
  });
  // It empties the list, which must not keep a graph's inputs alive while the graph runs.
  module.def(
      "run_in_account_of",
      [](const py::list& tensors, py::function work, bool with_factories) {
        auto owner = pool::owner_of_results(tensors.cast<Tensors>());
        tensors.attr("clear")();
        return result_of(work, [&](auto call) { pool::run_in_account(std::move(owner), with_factories, call); });
      },
      "tensors"_a, "work"_a, py::kw_only(), "with_factories"_a);
  module.def("run_with_passing_addresses", [](py::function work) {
    pool::AddressScope scope(pool::AddressScope::kAnyUse);
    return work();
  });
  module.def("run_without_making_cells", [](py::function work) {
    ops::IsInsideKernel inside(true);
    return work();
  });
  // To whatever compares dispatch keys meanwhile, a cell is like a plain tensor, and a recorded pass like another.
  module.def("call_with_even_keys", [](py::function function, py::args arguments) {
    const auto now = c10::impl::tls_local_dispatch_key_set();
    c10::impl::ForceDispatchKeyGuard even(now.included_.add(ops::kTensorKey).remove(ops::kTapeKey),
                                          now.excluded_.remove(ops::kTensorKey));
    return function(*arguments);
  });
  module.def("empty_in_account",
             [](c10::Device device, std::vector<int64_t> sizes, std::vector<int64_t> strides, c10::ScalarType dtype) {
               return pool::empty_in_account(sizes, strides, dtype, device);
             });
  module.def("reinterpret", &reinterpret);
  py::class_<lazy::SeeingInsideSubclasses>(module, "SeeingInsideSubclasses", py::module_local()).def(py::init<>());
}

}  // namespace memkit
