#include "torch/bindings/module.h"
#include "torch/compat.h"
#include "torch/weights/offloader.h"

namespace memkit {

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
  module.def("has_other_owners", [](const at::Tensor& tensor) {
    return compat::has_other_owners(tensor.unsafeGetTensorImpl()->unsafe_storage());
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

}  // namespace memkit
