#include "torch/meter/meter.h"

#include "torch/bindings/module.h"

namespace memkit {

void bind_meter(py::module_& module) {
  py::class_<meter::Meter>(module, "Meter", py::module_local())
      .def(py::init<c10::Device>())
      .def("current", &meter::Meter::current)
      .def("take_peak", &meter::Meter::take_peak);
}

}  // namespace memkit
