#include <c10/core/CPUAllocator.h>

#include "torch/bindings/module.h"
#include "torch/compat.h"
#include "torch/files/bound_files.h"
#include "torch/files/file_tensor.h"
#include "torch/locks.h"
#include "torch/tiers/engine.h"

namespace memkit {

void bind_weights(py::module_& module) {
  py::class_<StableFile, std::shared_ptr<StableFile>>(module, "StableFile", py::module_local())
      .def_static("watch", &files::bind_file);
  module.def("prepare_for_write", &files::prepare_for_write);
  module.def(
      "set_homes",
      [](std::string folder, size_t pinned_share, size_t most_dirty) {
        std::lock_guard lock(locks::residency);
        tiers::Engine::set_scratch_folder(std::move(folder));
        tiers::Engine::set_pinned_share(pinned_share);
        DirtyPages::most = most_dirty;
      },
      py::kw_only(), "folder"_a, "pinned_share"_a, "most_dirty"_a);
  module.def("is_on_disk", [](const std::string& folder) {
    std::lock_guard lock(locks::residency);
    return tiers::Engine::is_on_disk(folder);
  });
  module.def("tensor_in_file",
             [](std::shared_ptr<StableFile> file, int64_t offset, size_t nbytes, const at::Tensor& like) {
               return files::tensor_in_file(std::move(file), offset, nbytes, Geometry::of(like));
             });
  module.def("can_be_lazy", [](const at::Tensor& tensor) { return lazy::can_be_lazy(tensor); });
  // In one call, since the twin takes the tensor's autograd state, and Ctrl-C must not come between the two.
  module.def("swap_with_guarded_twin",
             [](py::handle tensor, py::function swap) { swap(tensor, lazy::guarded_twin(tensor.cast<at::Tensor>())); });
  // These leave a lazy storage lazy.
  module.def("has_other_owners", [](const at::Tensor& tensor) {
    const auto& storage = lazy::storage_of(tensor);
    return storage && compat::has_other_owners(storage);
  });
  module.def("has_foreign_memory", &lazy::has_foreign_memory);
  module.def("count_owners", [](const at::Tensor& tensor) { return compat::count_owners(lazy::storage_of(tensor)); });
  module.def("storage_id", [](const at::Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(lazy::storage_of(tensor).unsafeGetStorageImpl());
  });
  module.def("whole_storage", [](const at::Tensor& tensor) { return lazy::bytes_of(lazy::storage_of(tensor)); });
  module.def("storage_bytes", [](const at::Tensor& tensor) { return lazy::storage_of(tensor).nbytes(); });
}

}  // namespace memkit
