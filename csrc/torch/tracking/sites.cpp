#include "torch/tracking/sites.h"

#include <ATen/record_function.h>
#include <Python.h>
#include <c10/util/flat_hash_map.h>
#include <frameobject.h>

#include <algorithm>
#include <atomic>
#include <map>

namespace memkit::meter {
namespace {

enum class Author { kRuntime, kLibrary, kUser };

struct File {
  Author author;
  uint32_t number;
};

// Used under the GIL. A site's number lasts as long as the process, since records outlive their blocks.
struct Sites {
  std::vector<std::string> runtime, libraries;
  ska::flat_hash_map<PyObject*, File> files;  // By name. It holds a reference, so that no address is used twice.
  std::map<std::string, uint32_t> file_numbers;
  std::vector<std::string> file_names;
  std::map<std::tuple<uint32_t, int, const char*>, SiteId> numbers;
  std::vector<Site> all{1};
  at::CallbackHandle callback = 0;
}& sites = *new Sites;

thread_local SiteId own_site = 0;
std::atomic<SiteId> latest_site = 0;
thread_local int operators_running = 0;

// The deeper folder decides, because packages are often installed inside the standard library's.
Author author_of(const std::string& path) {
  const auto depth = [&](const std::vector<std::string>& folders) {
    size_t deepest = 0;
    for (const auto& folder : folders)
      if (path.starts_with(folder)) deepest = std::max(deepest, folder.size());
    return deepest;
  };
  const auto runtime = depth(sites.runtime), library = depth(sites.libraries);
  return library > runtime ? Author::kLibrary : runtime ? Author::kRuntime : Author::kUser;
}

File file_of(PyFrameObject* frame) {
  auto* code = PyFrame_GetCode(frame);
  auto* name = code->co_filename;
  Py_DECREF(code);
  if (const auto found = sites.files.find(name); found != sites.files.end()) return found->second;
  auto* encoded = PyUnicode_EncodeFSDefault(name);
  if (!encoded) PyErr_Clear();
  const std::string path = encoded ? PyBytes_AS_STRING(encoded) : "?";
  Py_XDECREF(encoded);
  const auto [entry, is_new] = sites.file_numbers.try_emplace(path, sites.file_names.size());
  if (is_new) sites.file_names.push_back(path);
  Py_INCREF(name);
  return sites.files[name] = {author_of(path), entry->second};
}

SiteId number_of(uint32_t file, int line, const char* op) {
  auto& number = sites.numbers[{file, line, op}];
  if (number) return number;
  const std::string_view name = op;
  const bool joins = name == "aten::cat" || name.starts_with("aten::concat") || name.ends_with("stack");
  number = 2 * sites.all.size() + joins;
  sites.all.push_back({sites.file_names[file], line, op});
  return number;
}

bool is_operator(const at::RecordFunction& call) { return std::string_view(call.name()).starts_with("aten::"); }

std::unique_ptr<at::ObserverContext> begin_operator(const at::RecordFunction& call) {
  if (!is_operator(call) || operators_running++ || !Py_IsInitialized() || !PyGILState_GetThisThreadState())
    return nullptr;
  const auto gil = PyGILState_Ensure();
  note_site(call.name());
  PyGILState_Release(gil);
  return nullptr;
}

void end_operator(const at::RecordFunction& call, at::ObserverContext*) {
  if (is_operator(call) && operators_running) --operators_running;
}

}  // namespace

SiteId current_site() { return own_site ? own_site : latest_site.load(std::memory_order_relaxed); }

Site describe(SiteId site) { return sites.all.at(site / 2); }

void set_foreign_folders(std::vector<std::string> runtime, std::vector<std::string> libraries) {
  sites.runtime = std::move(runtime);
  sites.libraries = std::move(libraries);
}

void note_site(const char* op) {
  File best{Author::kRuntime, 0};
  int line = 0;
  auto* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame) {
    if (const auto file = file_of(frame); file.author > best.author) best = file, line = PyFrame_GetLineNumber(frame);
    auto* outer = best.author == Author::kUser ? nullptr : PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = outer;
  }
  own_site = best.author == Author::kRuntime ? 0 : number_of(best.number, line, op);
  if (own_site) latest_site.store(own_site, std::memory_order_relaxed);
}

void start_noting_sites() {
  sites.callback = at::addGlobalCallback(
      at::RecordFunctionCallback(&begin_operator, &end_operator).scopes({at::RecordScope::FUNCTION}));
  note_site("");
}

void stop_noting_sites() {
  at::removeCallback(sites.callback);
  for (const auto& [name, file] : std::exchange(sites.files, {})) Py_DECREF(name);
}

}  // namespace memkit::meter
