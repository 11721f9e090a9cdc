#include "torch/bindings/module.h"
#include "torch/data/reader.h"
#include "torch/data/writer.h"

namespace memkit {

void bind_data(py::module_& module) {
  py::class_<data::Writer, std::unique_ptr<data::Writer, py::nodelete>>(module, "ArenaWriter", py::module_local())
      .def(py::init<int, int>())
      .def("empty", &data::Writer::empty)
      .def("send", &data::Writer::send);
  py::class_<data::Reader>(module, "ArenaReader", py::module_local())
      .def(py::init<int, bool>())
      .def_property_readonly("descriptor", &data::Reader::descriptor)
      .def("receive", &data::Reader::receive, WithoutGil());
}

}  // namespace memkit
