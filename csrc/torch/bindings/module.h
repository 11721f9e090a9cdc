#pragma once

#include <torch/csrc/utils/pybind.h>

namespace memkit {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

using namespace pybind11::literals;

// Data crosses to Python as the named tuples of `torch_memkit/_native/records.py`, always built by keyword.
inline py::object record(const char* name) { return py::module_::import("torch_memkit._native.records").attr(name); }

void bind_lazy(py::module_& module);
void bind_pinned(py::module_& module);
void bind_streams(py::module_& module);
void bind_data(py::module_& module);
void bind_weights(py::module_& module);
void bind_pool(py::module_& module);
void bind_foreign(py::module_& module);
void bind_meter(py::module_& module);
void bind_dry_run(py::module_& module);
void bind_tape(py::module_& module);

}  // namespace memkit
