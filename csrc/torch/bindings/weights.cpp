#include <c10/util/ScopeExit.h>

#include "torch/autograd_nodes.h"
#include "torch/bindings/module.h"
#include "torch/locks.h"
#include "torch/weights/bound_files.h"
#include "torch/weights/file_tensor.h"
#include "torch/weights/offloader.h"

namespace memkit {

void bind_weights(py::module_& module) {
  py::class_<StableFile, std::shared_ptr<StableFile>>(module, "StableFile", py::module_local())
      .def_static("watch", &weights::bind_file);
  module.def("prepare_for_write", &weights::prepare_for_write);
  module.def(
      "set_homes",
      [](std::string folder, size_t pinned_share) {
        std::lock_guard lock(locks::residency);
        transfer::Engine::set_scratch_folder(std::move(folder));
        transfer::Engine::set_pinned_share(pinned_share);
      },
      py::kw_only(), "folder"_a, "pinned_share"_a);
  module.def("is_on_disk", [](const std::string& folder) {
    std::lock_guard lock(locks::residency);
    return transfer::Engine::is_on_disk(folder);
  });
  module.def("tensor_in_file",
             [](std::shared_ptr<StableFile> file, int64_t offset, size_t nbytes, const at::Tensor& like) {
               return weights::tensor_in_file(std::move(file), offset, nbytes, Geometry::of(like));
             });
  module.def("can_be_lazy", [](const at::Tensor& tensor) { return lazy::can_be_lazy(tensor); });
  // In one call, since the twin takes the tensor's autograd state, and Ctrl-C must not come between the two.
  module.def("swap_with_guarded_twin",
             [](py::handle tensor, py::function swap) { swap(tensor, lazy::guarded_twin(tensor.cast<at::Tensor>())); });
  // The same for a gradient, which must be out of `weight.grad` for the swap. No other thread sees it gone.
  module.def("guard_gradient", [](const at::Tensor& weight, py::handle gradient, py::function swap) {
    if (!weight.grad().is_same(gradient.cast<at::Tensor>())) return false;
    if (lazy::can_be_lazy(weight.grad())) return true;
    weight.mutable_grad().reset();
    auto put_back = c10::make_scope_exit([&] { weight.mutable_grad() = gradient.cast<at::Tensor>(); });
    // One reference is the Python object's, and one is that of the cast.
    if (gradient.cast<at::Tensor>().use_count() > 2) return false;
    auto twin = lazy::guarded_twin(gradient.cast<at::Tensor>());
    swap(gradient, std::move(twin));
    return true;
  });
  // No backward pass adds to the weight's gradient during `work`. If one is doing so now, `work` is left out.
  module.def("unless_accumulating", [](const at::Tensor& weight, py::function work) {
    const auto node = torch::autograd::impl::grad_accumulator(weight);
    if (!node) return void(work());
    if (std::unique_lock lock(compat::mutex_of(*node), std::try_to_lock); lock) work();
  });
  // These leave a lazy storage lazy.
  module.def("has_other_owners", [](const at::Tensor& tensor) {
    const auto& storage = lazy::storage_of(tensor);
    return storage && compat::has_other_owners(storage);
  });
  module.def("count_owners", [](const at::Tensor& tensor) { return compat::count_owners(lazy::storage_of(tensor)); });
  module.def("storage_id", [](const at::Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(lazy::storage_of(tensor).unsafeGetStorageImpl());
  });
  module.def("storage_bytes", [](const at::Tensor& tensor) { return lazy::storage_of(tensor).nbytes(); });
  py::class_<weights::Offloader, std::shared_ptr<weights::Offloader>>(module, "Offloader", py::module_local())
      .def(py::init([](c10::Device device, size_t budget, size_t prefetch, bool may_cache,
                       std::optional<size_t> largest_own_need, std::string folder) {
             return std::make_shared<weights::Offloader>(
                 device, weights::Offloader::Options{budget, prefetch, may_cache, largest_own_need, std::move(folder)});
           }),
           "device"_a, py::kw_only(), "budget"_a, "prefetch"_a, "may_cache"_a, "largest_own_need"_a, "folder"_a)
      .def("note_export", &weights::Offloader::note_export, WithoutGil())
      .def("set_in_optimizer", &weights::Offloader::set_in_optimizer, WithoutGil())
      .def("moved_bytes", &weights::Offloader::moved_bytes)
      .def("resident_bytes", &weights::Offloader::resident_bytes, WithoutGil())
      .def("manage", &weights::Offloader::manage, WithoutGil())
      .def("set_reserved", &weights::Offloader::set_reserved, WithoutGil())
      .def("release", &weights::Offloader::release, WithoutGil());
}

}  // namespace memkit
