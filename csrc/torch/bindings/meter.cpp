#include "torch/meter/meter.h"

#include <torch/csrc/autograd/python_variable.h>

#include <unordered_set>

#include "torch/bindings/module.h"
#include "torch/lazy/tensor.h"
#include "torch/meter/tracker.h"

namespace memkit {
namespace {

// Not `THPVariable_Check`, whose `isinstance` can run the object's own code.
const at::Tensor* as_tensor(py::handle object) {
  const bool is_tensor = PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

// A tensor, or those in dicts and lists.
void label_all(py::handle object, meter::Label label, bool replace, int depth = 3) {
  if (const auto* tensor = as_tensor(object)) {
    meter::Tracker::label(*tensor, label, replace);
  } else if (depth > 0 && PyDict_Check(object.ptr())) {
    for (auto item : py::reinterpret_borrow<py::dict>(object)) label_all(item.second, label, replace, depth - 1);
  } else if (depth > 0 && PyList_Check(object.ptr())) {
    for (auto item : py::reinterpret_borrow<py::list>(object)) label_all(item, label, replace, depth - 1);
  }
}

// The GIL is held throughout: another thread must not find a reference to a tuple that it is still building.
int64_t lazy_bytes() {
  std::unordered_set<const lazy::LazyStorage*> seen;
  int64_t total = 0;
  const py::list objects = py::module_::import("gc").attr("get_objects")();
  for (py::handle object : objects) {
    const auto* tensor = PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) ? as_tensor(object) : nullptr;
    const auto* storage = tensor && tensor->defined() ? lazy::LazyStorage::of(*tensor) : nullptr;
    if (storage && !storage->has_bytes() && seen.insert(storage).second) total += storage->nbytes();
  }
  return total;
}

auto as_row(const meter::Sample& sample) {
  return std::tuple(sample.seconds, sample.level, sample.place.owner, static_cast<int>(sample.place.phase),
                    sample.bytes);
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
        py::list samples;
        for (const auto& sample : statement.samples) samples.append(as_row(sample));
        return py::make_tuple(as_row(statement.peak), statement.at_peak, statement.older, samples);
      });
  module.def("attach_to_cuda", &meter::attach_to_cuda);
  module.def("enter_module", &meter::enter_module);
  module.def("leave_module", [](meter::Owner owner, py::handle parameters, py::handle buffers) {
    meter::leave_module();
    for (auto weights : {parameters, buffers}) label_all(weights, {owner, meter::kWeights}, false);
  });
  module.def("current_owner", [] { return meter::current_call() ? meter::current_call()->place.owner : 0; });
  module.def("label", [](py::handle tensors, meter::Owner owner, uint8_t kind, bool replace) {
    TORCH_CHECK_VALUE(kind < meter::kKindCount, "no such kind of memory: ", +kind);
    label_all(tensors, {owner, static_cast<meter::Kind>(kind)}, replace);
  });
  module.def("owner_of", [](py::handle object) {
    const auto* tensor = as_tensor(object);
    return tensor ? meter::Tracker::owner_of(*tensor) : 0;
  });
  module.def("lazy_bytes", &lazy_bytes);
}

}  // namespace memkit
