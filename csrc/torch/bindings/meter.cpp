#include "torch/meter/meter.h"

#include <torch/csrc/autograd/python_variable.h>

#include "torch/bindings/module.h"
#include "torch/lazy/tensor.h"
#include "torch/meter/tracker.h"
#include "torch/pinned/in_place.h"

namespace memkit {
namespace {

// Not `THPVariable_Check`, whose `isinstance` can run the object's own code.
const at::Tensor* as_tensor(py::handle object) {
  const bool is_tensor = PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

void label_weights(meter::Owner owner, const py::iterable& objects) {
  for (py::handle object : objects)
    if (const auto* tensor = as_tensor(object)) meter::Tracker::label_weight(*tensor, owner);
}

py::object describe_sample(py::handle make, const meter::Sample& sample) {
  return make("seconds"_a = sample.seconds, "level"_a = sample.level, "owner"_a = sample.place.owner,
              "phase"_a = static_cast<int>(sample.place.phase), "by_kind"_a = sample.bytes);
}

}  // namespace

void bind_meter(py::module_& module) {
  py::class_<meter::Meter>(module, "Meter", py::module_local())
      .def(py::init<c10::Device>())
      .def("current", &meter::Meter::current)
      .def("take_peak", &meter::Meter::take_peak);
  py::class_<meter::Tracker>(module, "Tracker", py::module_local())
      .def(py::init())
      .def("stop", &meter::Tracker::stop)
      .def("seconds", &meter::Tracker::seconds)
      .def("peaks", &meter::Tracker::peaks)
      .def("statement", [](meter::Tracker& tracker, c10::Device device) {
        const auto statement = tracker.statement(device);
        const auto make = record("LedgerSample");
        py::list samples;
        for (const auto& sample : statement.samples) samples.append(describe_sample(make, sample));
        return record("Statement")("peak"_a = describe_sample(make, statement.peak), "born"_a = statement.born,
                                   "older"_a = statement.older, "lazy_bytes"_a = statement.lazy_bytes,
                                   "samples"_a = samples);
      });
  module.def("attach_to_cuda", &meter::attach_to_cuda);
  module.def("enter_module", &meter::enter_module);
  module.def("leave_module", &meter::leave_module);
  module.def("current_module", &meter::current_module);
  module.def("label_weights", &label_weights);
  module.def("label", [](const at::Tensor& tensor, meter::Owner owner, uint8_t kind) {
    TORCH_CHECK_VALUE(kind < meter::kKindCount, "no such kind of memory: ", +kind);
    meter::Tracker::label(tensor, {owner, static_cast<meter::Kind>(kind)});
  });
  module.def("owner_of", [](const at::Tensor& tensor) { return meter::Tracker::owner_of(tensor); });
  module.def("lazy_bytes", &lazy::LazyStorage::total_bytes);
  module.def("locked_in_place_bytes", &pinned::locked_in_place_bytes);
}

}  // namespace memkit
