#include "torch/bindings/module.h"
#include "torch/streams/segments.h"
#include "torch/streams/stream_gc.h"
#include "torch/tiers/engine.h"

namespace memkit {

void bind_streams(py::module_& module) {
  module.def("record_stream", &streams::record_stream);
  module.def("start_engine", &tiers::Engine::start, py::kw_only(), "upload"_a, "download"_a);
  module.def(
      "upload", [](const at::Tensor& tensor, c10::Device device) { return tiers::Engine::of(device).upload(tensor); },
      WithoutGil());
  module.def(
      "download", [](const at::Tensor& tensor) { return tiers::Engine::of(tensor.device()).download(tensor); },
      WithoutGil());
  module.def(
      "upload_into",
      [](const at::Tensor& target, const at::Tensor& tensor) {
        tiers::Engine::of(target.device()).upload_into(target, tensor);
      },
      WithoutGil());
  module.def("free_storage", &streams::free_storage);
  module.def("allocation_stream",
             [](const at::Tensor& tensor) { return streams::allocation_stream(tensor.storage()); });
  module.def("set_segment_lister", [](py::object lister) {
    streams::set_segment_lister([function = lister.release()] {
      py::gil_scoped_acquire gil;
      std::vector<streams::Segment> segments;
      for (py::handle item : function()) {
        segments.push_back({item.attr("address").cast<uintptr_t>(), item.attr("size").cast<size_t>(),
                            item.attr("stream").cast<c10::Stream>()});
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
