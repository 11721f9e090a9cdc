#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "torch/bindings/module.h"
#include "torch/modes.h"
#include "torch/pinned/host_allocator.h"
#include "torch/pinned/in_place.h"
#include "torch/pinned/stack.h"

namespace memkit {

namespace {

py::dict describe(const PoolStats& stats) {
  py::dict result;
  auto set = [&](const std::string& key, int64_t value) { result[key.c_str()] = value; };
  auto counter = [&](const std::string& name, const Counter& counter) {
    set(name + ".current", counter.current);
    set(name + ".peak", counter.peak);
    set(name + ".allocated", counter.allocated);
    set(name + ".freed", counter.freed);
  };
  auto timing = [&](const std::string& name, const Timing& timing) {
    set("num_" + name, timing.count);
    set(name + "_time.count", timing.count);
    set(name + "_time.total", timing.total);
    set(name + "_time.max", timing.max);
    set(name + "_time.min", timing.min);
    set(name + "_time.avg", timing.total / std::max<int64_t>(timing.count, 1));
  };
  counter("allocations", stats.slabs);
  counter("allocated_bytes", stats.slab_bytes);
  counter("active_requests", stats.blocks);
  counter("active_bytes", stats.block_bytes);
  timing("host_alloc", stats.acquire_time);
  timing("host_free", stats.release_time);
  return result;
}

// The pinned role for one call that asks torch for pinned memory itself, and so needs no operator intercepted.
py::object call_in_role(py::handle function, py::handle args, py::handle kwargs) {
  auto* outer = std::exchange(current_modes.host_allocator, pinned::role_allocator());
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
  current_modes.host_allocator = outer;
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A shape and a dtype need none of torch's argument parsing, which costs more than the pool does. None otherwise.
std::optional<at::Tensor> empty_pinned(py::handle size, py::handle options) {
  PyObject* dtype = PyDict_GetItemString(options.ptr(), "dtype");
  if (PyDict_Size(options.ptr()) != (dtype ? 1 : 0) || (dtype && !THPDtype_Check(dtype)) ||
      PyTuple_GET_SIZE(size.ptr()) == 0 || at::impl::torch_function_mode_enabled() ||
      c10::impl::dispatch_mode_enabled())
    return std::nullopt;
  if (PyTuple_GET_SIZE(size.ptr()) == 1 && PyTuple_Check(PyTuple_GET_ITEM(size.ptr(), 0)))
    size = PyTuple_GET_ITEM(size.ptr(), 0);
  c10::DimVector sizes;
  for (py::handle extent : py::reinterpret_borrow<py::tuple>(size)) {
    int overflow = 0;
    if (!PyLong_CheckExact(extent.ptr())) return std::nullopt;
    sizes.push_back(PyLong_AsLongLongAndOverflow(extent.ptr(), &overflow));
    if (sizes.back() < 0) return std::nullopt;
  }
  auto type = dtype ? reinterpret_cast<THPDtype*>(dtype)->scalar_type : c10::get_default_dtype_as_scalartype();
  if (c10::isQIntType(type) || at::globalContext().deterministicAlgorithms()) return std::nullopt;
  py::gil_scoped_release without_gil;
  return at::detail::empty_generic(sizes, pinned::role_allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU), type,
                                   std::nullopt);
}

}  // namespace

void bind_pinned(py::module_& module) {
  module.def("exchange_pinned", [](bool enabled) {
    install_kernels();
    return exchange_modes({current_modes.lazy, enabled ? pinned::role_allocator() : nullptr}).host_allocator != nullptr;
  });
  module.def("call_in_role", &call_in_role);
  module.def("empty_pinned", &empty_pinned);
  module.def("stack_pinned", [](const py::sequence& samples) -> std::optional<at::Tensor> {
    std::vector<at::Tensor> tensors;
    for (py::object sample : samples) {
      if (Py_TYPE(sample.ptr()) != reinterpret_cast<PyTypeObject*>(THPVariableClass)) return std::nullopt;
      tensors.push_back(THPVariable_Unpack(sample.ptr()));
    }
    py::gil_scoped_release without_gil;
    return pinned::stack(tensors);
  });
  module.def("serve_torch", &pinned::serve_torch);
  module.def("pool_stats", [] { return describe(pinned::managed_pool().stats()); });
  module.def("empty_pool_cache", [] { pinned::managed_pool().empty_cache(); }, WithoutGil());
  module.def(
      "set_pool_limit",
      [](std::optional<size_t> limit) { pinned::managed_pool().set_limit(limit.value_or(BlockPool::kNoLimit)); },
      WithoutGil());
  module.def("reserve_in_pool", &pinned::reserve, WithoutGil());
  module.def(
      "lock_in_place",
      [](const at::Tensor& tensor, bool shared) { return pinned::lock_in_place(tensor.storage(), shared); },
      WithoutGil());
  module.def(
      "unlock_in_place", [](const at::Tensor& tensor) { return pinned::unlock_in_place(tensor.storage()); },
      WithoutGil());
  module.def("unlock_dropped", &pinned::unlock_dropped, WithoutGil());
  py::module_::import("atexit").attr("register")(py::cpp_function(&pinned::stop_unlocking, WithoutGil()));
}

}  // namespace memkit
