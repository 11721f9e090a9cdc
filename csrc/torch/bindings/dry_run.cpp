#include <fcntl.h>

#include "core/overlay/session.h"
#include "torch/bindings/module.h"
#include "torch/dry_run/absent_gpu.h"
#include "torch/dry_run/placeholders.h"
#include "torch/dry_run/python_handler.h"

namespace memkit {
namespace {

// Once the overlay has ended, as it may have for a forked child, there is nothing to ask and nothing to tell.
template <class Work>
auto with_tree(Work work) {
  const overlay::Entered real_files;
  const auto* tree = overlay::current_tree();
  return tree ? work(*tree) : decltype(work(*tree))();
}

void bind_overlay(py::module_& module) {
  using overlay::Rule, overlay::Tree;
  module.def("begin_overlay", &overlay::begin);
  module.def("cover_new_libraries", &overlay::cover_new_libraries);
  module.def("end_overlay", &overlay::end);
  module.def("exchange_overlay_bypass", &overlay::exchange_bypass);
  module.def("overlay_diverts", &overlay::diverts);
  module.def(
      "write_for_real",
      [](const std::string& path, bool is_temporary) {
        with_tree([&](const Tree& tree) { tree.set_rule(path, is_temporary ? Rule::kTemporary : Rule::kCache); });
      },
      "path"_a, py::kw_only(), "is_temporary"_a);
  module.def("outlasts_overlay", [](const std::string& actual) {
    return with_tree([&](const Tree& tree) { return tree.outlasts_run(actual); });
  });
  module.def("path_in_overlay", [](const std::string& path) {
    const auto target = with_tree([&](const Tree& tree) {
      const auto place = tree.find(AT_FDCWD, path.c_str(), /*follows_link=*/true);
      return place.error || place.is_foreign ? overlay::Target{place.path, place.error} : tree.for_replacing(place);
    });
    return std::pair(py::bytes(target.path), target.error);
  });
  module.def("overlay_changes", [](bool deleted) {
    py::list paths;
    for (const auto& path : with_tree([&](const Tree& tree) { return tree.changes(deleted); }))
      paths.append(py::bytes(path));
    return paths;
  });
}

}  // namespace

void bind_dry_run(py::module_& module) {
  bind_overlay(module);
  module.def("begin_dry_run", [](const py::function& handler, int64_t capacity, bool has_gpu) {
    dry_run::start_intercepting(dry_run::python_handler(handler.ptr()), !has_gpu);
    dry_run::begin(capacity);
    dry_run::pretend_gpu(!has_gpu);
  });
  module.def("end_dry_run", [] {
    dry_run::stop_intercepting();
    dry_run::pretend_gpu(false);
    dry_run::end();
  });
  module.def("is_dry_thread", &dry_run::intercepts_this_thread);
  module.def("made_up_spans", &dry_run::made_up_spans);
  module.def("placeholder",
             [](const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides, at::ScalarType dtype,
                c10::Device device) { return dry_run::make(sizes, strides, dtype, device); });
  module.def("on_host", &dry_run::on_host);
  module.def("add_flags", [](const at::Tensor& tensor, uint8_t flags) { return dry_run::add_flags(tensor, flags); });
  module.def("card_usage", [] {
    const auto card = dry_run::card();
    return record("CardUsage")("allocated"_a = card.allocated, "reserved"_a = card.reserved,
                               "most_allocated"_a = card.most_allocated, "most_reserved"_a = card.most_reserved);
  });
  module.def("reset_card_peaks", &dry_run::reset_card_peaks);
  module.def("empty_card_cache", &dry_run::empty_card_cache);
  module.def("card_has_room", &dry_run::card_has_room);
}

}  // namespace memkit
