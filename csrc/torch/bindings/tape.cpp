#include <ATen/ops/empty_strided.h>
#include <pybind11/functional.h>
#include <torch/csrc/autograd/engine.h>

#include "core/chain.h"
#include "core/min_cut.h"
#include "torch/bindings/module.h"
#include "torch/current_stream.h"
#include "torch/pieces/proofs.h"
#include "torch/pinned/driver.h"
#include "torch/tape/pass.h"

// Its header takes longer to compile than this whole folder.
namespace torch::jit {
pybind11::object toPyObject(c10::IValue value);
}

namespace memkit {
namespace {

using namespace tape;

template <class T>
T field(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

template <class Read>
auto read_all(py::handle records, Read read) {
  std::vector<decltype(read(records))> items;
  for (py::handle record : records) items.push_back(read(record));
  return items;
}

template <class Item, class Describe>
py::list describe_all(const char* kind, const std::vector<Item>& items, Describe describe) {
  py::list rows;
  const auto make = record(kind);
  for (const auto& item : items) rows.append(describe(make, item));
  return rows;
}

chain::Forward read_forward(py::handle forward) {
  return {field<double>(forward, "cost"), field<int64_t>(forward, "first_need"), field<int64_t>(forward, "later_need")};
}

chain::Way read_way(py::handle way) {
  return {read_forward(way.attr("forward")), field<int64_t>(way, "saved"), field<double>(way, "backward_cost"),
          field<int64_t>(way, "backward_need"), field<bool>(way, "needs_forward")};
}

chain::Stage read_stage(py::handle stage) {
  return {read_forward(stage.attr("forward")), field<int64_t>(stage, "output"), field<int64_t>(stage, "gradients"),
          read_all(stage.attr("ways"), read_way)};
}

py::object solve_chain(py::handle records, int64_t budget) {
  const auto stages = read_all(records, read_stage);
  decltype(chain::solve(stages, budget)) actions;
  without_gil([&] { actions = chain::solve(stages, budget); });
  if (!actions) return py::none();
  return describe_all("ChainAction", *actions, [](py::handle make, const auto& action) {
    return make("act"_a = int(action.act), "stage"_a = action.stage, "way"_a = action.way);
  });
}

Schedule::Stop read_stop(py::handle stop) {
  auto read_action = [](py::handle action) {
    return Schedule::Action{Schedule::Verb(field<int>(action, "verb")), field<int>(action, "subject"),
                            field<std::vector<int>>(action, "drops")};
  };
  return {read_all(stop.attr("actions"), read_action), field<std::vector<int>>(stop, "slots"),
          field<std::vector<int>>(stop, "drops")};
}

pieces::Heads read_heads(py::handle heads) {
  return {field<std::vector<int64_t>>(heads, "widths"), field<int64_t>(heads, "budget"),
          field<int64_t>(heads, "gradients"),           field<int64_t>(heads, "largest_gradient"),
          field<int64_t>(heads, "largest_whole"),       field<std::string>(heads, "folder"),
          field<double>(heads, "flops_for_a_byte")};
}

at::Tensor meta_tensor(const Geometry& geometry) {
  return at::empty_strided(geometry.sizes, geometry.strides, at::TensorOptions(geometry.dtype).device(c10::kMeta));
}

py::object describe_op(py::handle make, const Op& op) {
  std::vector<int> reads, leaves;
  for (const auto& operand : op.call.operands) reads.push_back(operand.value), leaves.push_back(operand.result);
  int64_t made = 0;
  for (const auto& geometry : op.result_shapes) made += geometry.numel();
  return make("name"_a = op.call.op.operator_name().name, "reads"_a = reads, "leaves"_a = leaves,
              "results"_a = op.results, "random"_a = bool(op.call.random), "foreign_hooks"_a = op.foreign_hooks,
              "opaque"_a = op.opaque, "after_emptying"_a = op.after_emptying, "node"_a = op.node,
              "structure"_a = op.structure, "shapes"_a = op.shapes, "elements_read"_a = op.elements,
              "elements_made"_a = made, "workspace"_a = op.workspace, "state_bytes"_a = op.state_bytes,
              "unexplained"_a = op.unexplained, "pieces_workspace"_a = op.in_pieces.workspace,
              "pieces_held"_a = op.in_pieces.held);
}

py::object describe_value(py::handle make, const Value& value) {
  return make("buffer"_a = value.buffer, "producer"_a = value.producer, "source"_a = value.source,
              "used_in_forward"_a = value.used_in_forward);
}

py::object describe_buffer(py::handle make, const Buffer& buffer) {
  return make("nbytes"_a = buffer.nbytes, "born"_a = buffer.born, "released"_a = buffer.released,
              "value"_a = buffer.value, "emptied"_a = buffer.emptied, "differentiable"_a = buffer.differentiable);
}

py::object describe_slot(py::handle make, const SavedSlot& slot) {
  return make("buffer"_a = slot.buffer, "node"_a = slot.node, "alive"_a = slot.alive);
}

py::object describe_reading(py::handle make, const Reading& reading) {
  return make("stop"_a = reading.stop, "peak_before"_a = reading.peak_before, "own_peak"_a = reading.own_peak);
}

// A repeatable operator's positional arguments and results, as meta tensors.
py::object describe_call(const Op& op) {
  std::vector<at::Tensor> operands, results;
  for (const auto& operand : op.call.operands) operands.push_back(meta_tensor(operand.shape.geometry));
  for (const auto& geometry : op.result_shapes) results.push_back(meta_tensor(geometry));
  py::list arguments;
  const auto stack = op.call.with(operands);
  for (size_t index = 0; index < stack.size() && !op.call.op.schema().arguments()[index].kwarg_only(); ++index)
    arguments.append(torch::jit::toPyObject(stack[index]));
  return record("RecordedCall")("arguments"_a = arguments, "results"_a = results);
}

// The engine's own thread may let go of a callback after `backward()` has returned. To wait for the GIL there aborts a
// process that is ending, so the function is dropped as soon as it has run.
void after_backward(std::function<void()> callback) {
  auto once = std::make_shared<std::function<void()>>(std::move(callback));
  torch::autograd::Engine::get_default_engine().queue_callback([once] { std::exchange(*once, nullptr)(); });
}

void bind_pass(py::module_& module) {
  py::class_<Saved>(module, "Saved", py::module_local()).def("unpack", &Saved::unpack, WithoutGil());
  py::class_<Readings, std::shared_ptr<Readings>>(module, "Readings", py::module_local())
      .def("rows", [](const Readings& readings) {
        std::lock_guard lock(locks::residency);
        return describe_all("Reading", readings.rows, describe_reading);
      });
  py::class_<Pass, std::shared_ptr<Pass>>(module, "Pass", py::module_local())
      .def(py::init([](c10::Device device, int64_t budget, std::vector<std::shared_ptr<ForwardPlan>> plans,
                       bool is_example, py::handle heads, std::shared_ptr<pool::Account> account) {
             return std::make_shared<Pass>(device, budget, std::move(plans), is_example, read_heads(heads),
                                           std::move(account));
           }),
           "device"_a, "budget"_a, "plans"_a, "is_example"_a, "heads"_a, "account"_a)
      .def("leave_to_pool", [](Pass& pass, const std::vector<int>& buffers) { pass.tape.leave_to_pool(buffers); })
      .def_static("is_recording", &ops::InterceptGuard::active)
      .def("pack",
           [](std::shared_ptr<Pass> pass, const at::Tensor& tensor) { return std::make_unique<Saved>(pass, tensor); })
      // The function is given the pass, because holding it would make a cycle that Python cannot see.
      .def("on_backward",
           [](Pass& pass, std::function<void(std::shared_ptr<Pass>, bool)> begin) {
             pass.on_backward = [&pass, begin](bool keeps_graph) { begin(pass.shared_from_this(), keeps_graph); };
           })
      .def("stop", [](Pass& pass) { pass.recorder.value().stop(); })
      .def("greedy_peak",
           [](Pass& pass) {
             return pass.recorder.value().policy.is_greedy() ? std::optional(pass.tape.meter.highest()) : std::nullopt;
           })
      .def("make_room",
           [](Pass& pass, size_t nbytes) { pass.recorder.value().policy.drop_for(nbytes, meter::Giving::kAll); })
      .def("close", &Pass::close)
      .def("has_ops", [](Pass& pass) { return !pass.tape.ops.empty(); })
      .def("signature", &Pass::signature, py::kw_only(), "sizes"_a)
      .def("sizes", &Pass::sizes)
      .def("resident_values", &Pass::resident_values)
      .def("offloaded_values", &Pass::offloaded_values)
      .def("held_by_program", &Pass::buffers_held_by_program)
      .def("move_logits_out", &Pass::move_logits_out)
      .def("follow", [](Pass& pass, std::shared_ptr<Schedule> schedule) { return pass.follow(std::move(schedule)); })
      .def("stand_in_for", &Pass::stand_in_for)
      .def("current", [](Pass& pass) { return pass.tape.meter.current(); })
      .def("take_peak", [](Pass& pass) { return pass.tape.meter.take_peak(); })
      .def("highest", [](Pass& pass) { return pass.tape.meter.highest(); })
      .def("check_digests", [](Pass& pass) { pass.tape.check_digests(); })
      .def("first_node", [](Pass& pass) { return pass.tape.first_node; })
      .def("unexplained",
           [](Pass& pass) { return pass.recorder.value().unexplained() + pass.tape.room_for_snapshots(); })
      .def("ops", [](Pass& pass) { return describe_all("RecordedOp", pass.tape.ops, describe_op); })
      .def("call", [](Pass& pass, size_t position) { return describe_call(pass.tape.ops.at(position)); })
      .def("values", [](Pass& pass) { return describe_all("RecordedValue", pass.tape.values, describe_value); })
      .def("buffers", [](Pass& pass) { return describe_all("RecordedBuffer", pass.tape.buffers, describe_buffer); })
      .def("slots", [](Pass& pass) { return describe_all("RecordedSlot", pass.tape.slots, describe_slot); });
}

}  // namespace

void bind_tape(py::module_& module) {
  pieces::keep_proofs_in([](c10::Device device) {
    py::gil_scoped_acquire gil;
    return py::module_::import("torch_memkit._native.proofs").attr("folder_for")(device).cast<std::string>();
  });
  module.def("after_backward", &after_backward);
  module.def("solve_chain", &solve_chain);
  module.def("min_cut", &min_cut);
  module.def("run_unrecorded", [](std::shared_ptr<pool::Account> account, py::handle heads, py::function call) {
    pieces::Unrecorded unrecorded(std::move(account), read_heads(heads));
    auto result = call();
    return std::pair(result, unrecorded.meter.highest());
  });
  module.def("install_tape_kernels", &ops::install_interceptor_kernels);
  module.def("is_capturing", [](c10::Device device) { return pinned::is_capturing(current_stream(device)); });
  module.def("has_virtual_memory", &pinned::has_virtual_memory);
  module.def("is_listed", [](const std::string& fact, std::string name, std::string overload) {
    return ops::listed(fact, {std::move(name), std::move(overload)}) != ops::Listed::kNo;
  });
  py::class_<ForwardPlan, std::shared_ptr<ForwardPlan>>(module, "ForwardPlan", py::module_local())
      .def(py::init([](std::vector<size_t> structure, std::vector<size_t> elements, std::vector<int64_t> slack,
                       std::vector<std::vector<int>> left_to_pool, std::vector<bool> runs_again, py::handle actions) {
             auto read_action = [](py::handle action) { return ForwardPlan::Action(action.cast<int>()); };
             return ForwardPlan{std::move(structure),    std::move(elements),   std::move(slack),
                                std::move(left_to_pool), std::move(runs_again), read_all(actions, read_action)};
           }),
           py::kw_only(), "structure"_a, "elements"_a, "slack"_a, "left_to_pool"_a, "runs_again"_a, "actions"_a);
  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule", py::module_local())
      .def(py::init([](std::vector<int> kept, py::handle stops) {
             return Schedule{std::move(kept), read_all(stops, read_stop)};
           }),
           py::kw_only(), "kept"_a, "stops"_a);
  py::class_<writes::Backup>(module, "Backup", py::module_local())
      .def(py::init())
      .def("add", &writes::Backup::add)
      .def("restore", &writes::Backup::restore);
  py::class_<meter::ArenaUse>(module, "ArenaUse", py::module_local())
      .def(py::init([] { return std::make_unique<meter::ArenaUse>(/*serves_all=*/true); }))
      .def("expect", &meter::ArenaUse::expect);
  bind_pass(module);
}

}  // namespace memkit
