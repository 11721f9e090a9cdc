#include "torch/bindings/module.h"

#include <torch/csrc/Exceptions.h>

#include "torch/fork.h"

PYBIND11_MODULE(_C, module) {
  // Torch's own translation, so that running out of memory is torch.OutOfMemoryError here too.
  pybind11::register_local_exception_translator(
      [](std::exception_ptr error) { torch::translate_exception_to_python(error); });
  memkit::fork::install_handlers();
  memkit::bind_lazy(module);
  memkit::bind_pinned(module);
  memkit::bind_streams(module);
  memkit::bind_data(module);
  memkit::bind_weights(module);
  memkit::bind_pool(module);
  memkit::bind_foreign(module);
  memkit::bind_meter(module);
  memkit::bind_dry_run(module);
  memkit::bind_tape(module);
}
