#pragma once

#include <torch/csrc/utils/pybind.h>

namespace memkit {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_lazy(py::module_& module);
void bind_pinned(py::module_& module);
void bind_streams(py::module_& module);
void bind_data(py::module_& module);
void bind_weights(py::module_& module);
void bind_meter(py::module_& module);
void bind_checkpoint(py::module_& module);

}  // namespace memkit
