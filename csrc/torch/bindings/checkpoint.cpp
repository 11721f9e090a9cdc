#include <ATen/ops/empty_strided.h>
#include <pybind11/functional.h>

#include "core/chain.h"
#include "torch/bindings/module.h"
#include "torch/checkpoint/pass.h"
#include "torch/current_stream.h"
#include "torch/pinned/driver.h"

// Its header takes longer to compile than this whole folder.
namespace torch::jit {
pybind11::object toPyObject(c10::IValue value);
}

namespace memkit {
namespace {

using namespace checkpoint;

void bind_chain(py::module_& module) {
  py::class_<chain::Forward>(module, "ChainForward", py::module_local()).def(py::init<double, int64_t, int64_t>());
  py::class_<chain::Way>(module, "ChainWay", py::module_local())
      .def(py::init<chain::Forward, int64_t, double, int64_t, bool>());
  py::class_<chain::Stage>(module, "ChainStage", py::module_local())
      .def(py::init<chain::Forward, int64_t, int64_t, std::vector<chain::Way>>());
  module.def(
      "solve_chain",
      [](const std::vector<chain::Stage>& stages, int64_t budget) {
        std::optional<std::vector<std::tuple<int, int, int>>> rows;
        if (const auto actions = chain::solve(stages, budget)) {
          rows.emplace();
          for (const auto& action : *actions) rows->emplace_back(int(action.act), action.stage, action.way);
        }
        return rows;
      },
      WithoutGil());
}

at::Tensor meta_tensor(const Geometry& geometry) {
  return at::empty_strided(geometry.sizes, geometry.strides, at::TensorOptions(geometry.dtype).device(c10::kMeta));
}

py::tuple describe_op(const Op& op) {
  std::vector<std::pair<int, int>> operands;
  for (const auto& operand : op.call.operands) operands.emplace_back(operand.value, operand.result);
  int64_t made = 0;
  for (const auto& geometry : op.result_shapes) made += geometry.numel();
  return py::make_tuple(op.call.op.operator_name().name, operands, op.results, op.repeatable, bool(op.call.random),
                        op.call.settings.autocast, op.foreign_hooks, op.opaque, op.after_emptying, op.node,
                        op.structure, op.shapes, op.elements, made, op.workspace, op.unexplained);
}

// A repeatable operator's positional arguments and results, as meta tensors.
py::tuple describe_call(const Op& op) {
  std::vector<at::Tensor> operands, results;
  for (const auto& operand : op.call.operands) operands.push_back(meta_tensor(operand.shape.geometry));
  for (const auto& geometry : op.result_shapes) results.push_back(meta_tensor(geometry));
  py::list arguments;
  const auto stack = op.call.with(operands);
  for (size_t index = 0; index < stack.size() && !op.call.op.schema().arguments()[index].kwarg_only(); ++index)
    arguments.append(torch::jit::toPyObject(stack[index]));
  return py::make_tuple(arguments, results);
}

template <class Item, class Describe>
py::list describe_all(const std::vector<Item>& items, Describe describe) {
  py::list rows;
  for (const auto& item : items) rows.append(describe(item));
  return rows;
}

void bind_pass(py::module_& module) {
  py::class_<Saved>(module, "Saved", py::module_local()).def("unpack", &Saved::unpack, WithoutGil());
  py::class_<Readings, std::shared_ptr<Readings>>(module, "Readings", py::module_local())
      .def_readonly("rows", &Readings::rows);
  py::class_<Pass, std::shared_ptr<Pass>>(module, "Pass", py::module_local())
      .def(py::init<c10::Device, int64_t, std::vector<std::shared_ptr<Guide>>, bool>())
      .def_static("is_recording", &ops::InterceptGuard::active)
      .def("pack",
           [](std::shared_ptr<Pass> pass, const at::Tensor& tensor) { return std::make_unique<Saved>(pass, tensor); })
      .def("set_movers",
           [](Pass& pass, decltype(Tape::park) park, decltype(Tape::fetch) fetch) {
             pass.tape.park = std::move(park);
             pass.tape.fetch = std::move(fetch);
           })
      // The function is given the pass, because holding it would make a cycle that Python cannot see.
      .def("on_backward",
           [](Pass& pass, std::function<void(Pass*, bool)> begin) {
             pass.on_backward = [&pass, begin](bool keeps_graph) { begin(&pass, keeps_graph); };
           })
      .def("stop", [](Pass& pass) { pass.recorder.value().stop(); })
      .def("hoarded", [](Pass& pass) { return pass.recorder.value().keeper.hoards(); })
      .def("make_room", [](Pass& pass, size_t nbytes) { pass.recorder.value().keeper.make_room(nbytes); })
      .def("close", &Pass::close)
      .def("has_ops", [](Pass& pass) { return !pass.tape.ops.empty(); })
      .def("signature", &Pass::signature)
      .def("present", &Pass::present)
      .def("held_by_program", &Pass::buffers_held_by_program)
      .def("follow", [](Pass& pass, std::shared_ptr<Schedule> schedule) { return pass.follow(std::move(schedule)); })
      .def("rehearse", &Pass::rehearse)
      .def("current", [](Pass& pass) { return pass.tape.meter.current(); })
      .def("take_peak", [](Pass& pass) { return pass.tape.meter.take_peak(); })
      .def("first_node", [](Pass& pass) { return pass.tape.first_node; })
      .def("unexplained", [](Pass& pass) { return pass.recorder.value().unexplained(); })
      .def("ops", [](Pass& pass) { return describe_all(pass.tape.ops, describe_op); })
      .def("call", [](Pass& pass, size_t position) { return describe_call(pass.tape.ops.at(position)); })
      .def("values",
           [](Pass& pass) {
             return describe_all(pass.tape.values, [](const Value& v) {
               return py::make_tuple(v.buffer, v.producer, v.source, v.used_in_forward);
             });
           })
      .def("buffers",
           [](Pass& pass) {
             return describe_all(pass.tape.buffers, [](const Buffer& b) {
               return py::make_tuple(b.nbytes, b.born, b.released, b.value, b.emptied, b.differentiable);
             });
           })
      .def("tickets", [](Pass& pass) {
        return describe_all(pass.tape.tickets,
                            [](const Ticket& t) { return py::make_tuple(t.buffer, t.node, t.alive); });
      });
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  bind_chain(module);
  module.def("install_tape_kernels", &ops::install_interceptor_kernels);
  module.def("is_capturing", [](c10::Device device) { return pinned::is_capturing(current_stream(device)); });
  module.def("is_listed", [](const std::string& fact, std::string name, std::string overload) {
    return ops::listed(fact, {std::move(name), std::move(overload)}) != ops::Listed::kNo;
  });
  py::class_<Guide, std::shared_ptr<Guide>>(module, "Guide", py::module_local())
      .def(py::init([](std::vector<size_t> structure, std::vector<size_t> elements, const std::vector<int>& fates) {
        Guide guide{std::move(structure), std::move(elements)};
        for (int fate : fates) guide.fates.push_back(Guide::Fate(fate));
        return guide;
      }));
  using Action = std::tuple<int, int, std::vector<int>>;
  using Stop = std::tuple<std::vector<Action>, std::vector<int>, std::vector<int>>;
  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule", py::module_local())
      .def(py::init([](std::vector<int> kept, const std::vector<Stop>& stops) {
        Schedule schedule{std::move(kept)};
        for (const auto& [actions, tickets, drops] : stops) {
          auto& stop = schedule.stops.emplace_back(Schedule::Stop{{}, tickets, drops});
          for (const auto& [verb, subject, dropped] : actions)
            stop.actions.push_back({Schedule::Verb(verb), subject, dropped});
        }
        return schedule;
      }));
  bind_pass(module);
}

}  // namespace memkit
