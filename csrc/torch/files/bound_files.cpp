#include "torch/files/bound_files.h"

#include <fcntl.h>

#include <cstring>
#include <system_error>
#include <vector>

#include "core/overlay/session.h"
#include "torch/locks.h"

namespace memkit::files {
namespace {

auto& bound_files = *new std::vector<std::weak_ptr<StableFile>>;

// The arguments of "open" are a path or a descriptor, a mode and the flags. Those of "os.truncate" begin alike.
int on_audit_event(const char* event, PyObject* arguments, void*) {
  const bool opens = std::strcmp(event, "open") == 0;
  if ((!opens && std::strcmp(event, "os.truncate") != 0) || bound_files.empty()) return 0;
  if (PyTuple_GET_SIZE(arguments) != (opens ? 3 : 2)) return 0;
  if (opens && (PyLong_AsLong(PyTuple_GET_ITEM(arguments, 2)) & (O_ACCMODE | O_TRUNC)) == O_RDONLY) return 0;
  PyObject* encoded = nullptr;
  if (!PyUnicode_FSConverter(PyTuple_GET_ITEM(arguments, 0), &encoded)) {
    PyErr_Clear();  // A descriptor, whose file is open already.
    return 0;
  }
  const std::string path = PyBytes_AS_STRING(encoded);
  Py_DECREF(encoded);
  try {
    prepare_for_write(path, /*has_read_its_tensors=*/false);
    return 0;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return -1;
  }
}

}  // namespace

std::shared_ptr<StableFile> bind_file(int descriptor, std::string name) {
  [[maybe_unused]] static int once = PySys_AddAuditHook(&on_audit_event, nullptr);
  std::erase_if(bound_files, [](const auto& file) { return file.expired(); });
  auto file = StableFile::watch(descriptor, std::move(name));
  bound_files.push_back(file);
  return file;
}

void prepare_for_write(const std::string& path, bool has_read_its_tensors) {
  struct stat status;
  if (bound_files.empty() || overlay::diverts(path) || stat(path.c_str(), &status) != 0) return;
  for (const auto& known : std::vector(bound_files)) {
    const auto file = known.lock();
    if (file && file->depends_on(status) && !(has_read_its_tensors && file->has_changed()))
      without_gil([&] { file->prepare_for_write(); });
  }
}

}  // namespace memkit::files
