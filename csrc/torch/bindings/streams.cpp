#include <torch/csrc/Stream.h>

#include "torch/bindings/module.h"
#include "torch/streams/segments.h"
#include "torch/streams/stream_gc.h"

namespace memkit {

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

}  // namespace memkit
