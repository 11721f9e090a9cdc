#include "torch/meter/meter.h"

#include <torch/csrc/autograd/python_variable.h>

#include "torch/bindings/module.h"
#include "torch/lazy/tensor.h"
#include "torch/pinned/in_place.h"
#include "torch/tracking/tracker.h"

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

py::object describe_origin(meter::Origin origin) {
  return record("Origin")("owner"_a = origin.owner, "site"_a = origin.site);
}

py::object describe_moment(const meter::Moment& moment) {
  py::dict born;
  for (const auto& [origin, sizes] : moment.born) born[describe_origin(origin)] = sizes;
  return record("Moment")("sample"_a = describe_sample(record("LedgerSample"), moment.sample), "site"_a = moment.site,
                          "born"_a = born);
}

py::object describe_statement(meter::Tracker& tracker, c10::Device device) {
  const auto statement = tracker.statement(device);
  const auto make = record("LedgerSample");
  py::list samples;
  for (const auto& sample : statement.samples) samples.append(describe_sample(make, sample));
  py::object refused = py::none();
  if (statement.refusal) {
    const auto& [refusal, moment] = *statement.refusal;
    refused = record("Refusal")("requested"_a = refusal.requested, "allocated"_a = refusal.allocated,
                                "reserved"_a = refusal.reserved, "free"_a = refusal.free,
                                "moment"_a = describe_moment(moment));
  }
  return record("Statement")("peak"_a = describe_moment(statement.peak), "older"_a = statement.older,
                             "refusal"_a = refused, "lazy_bytes"_a = statement.lazy_bytes,
                             "older_checks"_a = statement.older_checks, "samples"_a = samples);
}

py::list describe_suspects(meter::Tracker& tracker) {
  const auto pile = [](const meter::Pile& each) {
    return record("Pile")("step"_a = each.step, "bytes"_a = each.bytes, "seconds"_a = each.seconds);
  };
  py::list all;
  for (const auto& [device, suspect] : tracker.suspects())
    all.append(record("Suspect")("device"_a = device, "origin"_a = describe_origin(suspect.origin),
                                 "clock"_a = static_cast<int>(suspect.clock), "start"_a = pile(suspect.from),
                                 "end"_a = pile(suspect.to)));
  return all;
}

// The objects of these types that Python code holds. The GIL is kept throughout, because the list of all objects has
// some that other threads are still building.
py::list live_objects(const py::tuple& types) {
  const py::list all = py::module_::import("gc").attr("get_objects")();
  py::list found;
  for (py::handle object : all) {
    bool wanted = false;
    for (py::handle type : types)
      wanted |= PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
    if (!wanted) continue;
    // The list has one reference. Torch has another for as long as its own code holds the tensor.
    const auto* tensor = as_tensor(object);
    if (!tensor || object.ref_count() > 1 + (tensor->use_count() > 1)) found.append(object);
  }
  return found;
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
      .def("statement", &describe_statement)
      .def("level", &meter::Tracker::level)
      .def("most_reserved", &meter::Tracker::most_reserved)
      .def("tick",
           [](meter::Tracker& tracker, uint8_t clock) {
             TORCH_CHECK_VALUE(clock < meter::kClockCount, "no such clock: ", +clock);
             tracker.tick(static_cast<meter::Clock>(clock));
           })
      .def("suspects", &describe_suspects)
      .def("origin_of",
           [](meter::Tracker& tracker, const at::Tensor& tensor) {
             const auto origin = tracker.origin_of(tensor);
             return origin ? describe_origin(*origin) : py::none();
           })
      .def("host_refused", [](meter::Tracker& tracker, int64_t requested, int64_t allocated, int64_t free) {
        tracker.host_refused({requested, allocated, allocated, free});
      });
  module.def("describe_site", [](meter::SiteId number) {
    const auto site = meter::describe(number);
    return record("Site")("file"_a = py::bytes(site.file), "line"_a = site.line, "op"_a = site.op);
  });
  module.def("set_foreign_folders", &meter::set_foreign_folders);
  module.def("backward_nodes", &meter::backward_nodes);
  module.def("live_objects", &live_objects);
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
