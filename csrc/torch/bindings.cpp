// The Python module.
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Stream.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/compat.h"
#include "torch/data/reader.h"
#include "torch/data/writer.h"
#include "torch/lazy/evaluate.h"
#include "torch/lazy/tensor.h"
#include "torch/modes.h"
#include "torch/pinned/host_allocator.h"
#include "torch/pinned/in_place.h"
#include "torch/pinned/stack.h"
#include "torch/streams/segments.h"
#include "torch/streams/stream_gc.h"
#include "torch/weights/offloader.h"

namespace memkit {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_lazy(py::module_& module) {
  module.def("exchange_lazy", [](bool enabled) {
    install_kernels();
    bool outer = exchange_modes({enabled, current_modes.host_allocator}).lazy;
    if (!enabled) {
      lazy::RecipeLock lock;
      lazy::clear_cached_values();
    }
    return outer;
  });
  module.def("is_lazy", [](const at::Tensor& tensor) { return lazy::LazyStorage::of(tensor) != nullptr; });
  module.def("materialize", [](const at::Tensor& tensor) { lazy::materialize(tensor); }, WithoutGil());
}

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

void bind_streams(py::module_& module) {
  module.def("record_stream", &streams::record_stream);
  module.def("free_storage", &streams::free_storage);
  module.def("allocation_stream",
             [](const at::Tensor& tensor) { return streams::allocation_stream(tensor.storage()); });
  module.def("set_segment_lister", [](py::object lister) {
    streams::set_segment_lister([function = lister.release()] {
      py::gil_scoped_acquire gil;
      std::vector<streams::Segment> segments;
      for (py::handle item : function()) {
        auto fields = item.cast<py::tuple>();
        auto* stream = reinterpret_cast<THPStream*>(fields[2].ptr());
        segments.push_back({fields[0].cast<uintptr_t>(), fields[1].cast<size_t>(),
                            c10::Stream::unpack3(stream->stream_id, stream->device_index,
                                                 static_cast<c10::DeviceType>(stream->device_type))});
      }
      return segments;
    });
  });
  struct Handle {
    std::optional<streams::StreamSafe> block;
  };
  py::class_<Handle>(module, "StreamSafe", py::module_local())
      .def(py::init([](std::optional<size_t> max_pending) {
        auto handle = std::make_unique<Handle>();
        handle->block.emplace(max_pending);
        return handle;
      }))
      .def("close", [](Handle& handle) { handle.block.reset(); });
}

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

void bind_weights(py::module_& module) {
  py::class_<StableFile, std::shared_ptr<StableFile>>(module, "StableFile", py::module_local())
      .def_static("watch", &StableFile::watch)
      .def_static("scratch", &StableFile::scratch);
  module.def("tensor_in_file",
             [](std::shared_ptr<StableFile> file, int64_t offset, size_t nbytes, const at::Tensor& like) {
               return weights::tensor_in_file(std::move(file), offset, nbytes, Geometry::of(like));
             });
  module.def("can_be_lazy", [](const at::Tensor& tensor) { return lazy::can_be_lazy(tensor); });
  module.def("guarded_twin", &lazy::guarded_twin);
  module.def("is_offloaded", [](const at::Tensor& tensor) {
    auto* storage = lazy::LazyStorage::of(tensor);
    return storage && storage->manager();
  });
  // The storage's identity, size and whether it has other tensors, without touching it.
  module.def("storage_facts", [](const at::Tensor& tensor) {
    const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    return std::tuple(reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl()), storage.nbytes(),
                      compat::has_other_owners(storage));
  });
  py::class_<weights::Offloader, std::shared_ptr<weights::Offloader>>(module, "Offloader", py::module_local())
      .def(py::init(
          [](size_t budget, size_t prefetch, std::optional<c10::Stream> upload, std::shared_ptr<StableFile> scratch) {
            auto stream = upload.value_or(c10::Stream(c10::Stream::DEFAULT, c10::kCPU));
            return std::make_shared<weights::Offloader>(budget, prefetch, stream, std::move(scratch));
          }))
      .def("manage", &weights::Offloader::manage, WithoutGil())
      .def("release", &weights::Offloader::release, WithoutGil());
}

}  // namespace
}  // namespace memkit

PYBIND11_MODULE(_C, module) {
  // Torch's own translation, so that running out of memory is torch.OutOfMemoryError here too.
  pybind11::register_local_exception_translator(
      [](std::exception_ptr error) { torch::translate_exception_to_python(error); });
  memkit::bind_lazy(module);
  memkit::bind_pinned(module);
  memkit::bind_streams(module);
  memkit::bind_data(module);
  memkit::bind_weights(module);
}
