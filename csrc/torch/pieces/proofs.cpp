#include "torch/pieces/proofs.h"

#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/hash.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/ops/bare_kernels.h"
#include "torch/ops/captured_call.h"
#include "torch/pieces/product.h"

namespace memkit::pieces {
namespace {

auto& folder_of_proofs = *new std::function<std::string(c10::Device)>;

// A library may put kernels of its own in the place of torch's.
std::string origins_of_kernels(c10::Device device) {
  std::string origins;
  const std::string start = device.is_cpu() ? "CPU:" : "CUDA:";
  for (const auto& [name, overload] : {std::pair("aten::mm", ""), {"aten::addmm", ""}, {"aten::sum", "dim_IntList"}}) {
    std::istringstream table(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).dumpComputedTable());
    for (std::string line; std::getline(table, line);)
      if (line.starts_with(start)) origins += line + "\n";
  }
  return origins;
}

class Entry {
 public:
  Entry(const std::string& claim, c10::Device device) {
    const std::filesystem::path folder = folder_of_proofs ? folder_of_proofs(device) : "";
    text_ = c10::str(folder.filename().string(), "\n", origins_of_kernels(device), claim, "\n");
    if (!folder.empty()) path_ = folder / c10::sha1(text_).str();
  }

  std::optional<bool> read() const {
    std::string found(text_with(false).size() + 1, '\0');
    found.resize(std::ifstream(path_).read(found.data(), found.size()).gcount());
    for (bool outcome : {true, false})
      if (found == text_with(outcome)) return outcome;
    return std::nullopt;
  }

  // A cache that cannot be written costs the next process a trial, and nothing else.
  void write(bool outcome) const {
    if (path_.empty()) return;
    std::error_code ignored;
    std::filesystem::create_directories(path_.parent_path(), ignored);
    const auto partial = c10::str(path_.string(), ".", getpid());
    std::ofstream(partial) << text_with(outcome);
    std::filesystem::rename(partial, path_, ignored);
  }

 private:
  std::string text_with(bool outcome) const { return text_ + (outcome ? "same bits\n" : "other bits\n"); }

  std::filesystem::path path_;
  std::string text_;
};

std::optional<bool> try_out(c10::Device device, c10::function_ref<bool()> holds) {
  std::optional<bool> outcome;
  try {
    ops::BareKernels bare;
    meter::Meter::leave_out(device, [&] { outcome = holds(); });
  } catch (const c10::OutOfMemoryError&) {
  } catch (const std::system_error&) {
  }
  if (!device.is_cpu()) c10::getDeviceAllocator(device.type())->emptyCache();
  return outcome;
}

}  // namespace

bool prove(const std::string& shapes, c10::Device device, c10::function_ref<bool()> holds) {
  static auto& known = *new std::map<std::string, bool>;
  if (Pretending::active) return true;
  std::lock_guard lock(locks::residency);
  const auto claim = c10::str(shapes, at::get_num_threads(), ";", ops::BackendSettings::current().as_text());
  if (const auto found = known.find(claim); found != known.end()) return found->second;
  const Entry entry(claim, device);
  auto outcome = entry.read();
  if (!outcome && (outcome = try_out(device, holds))) entry.write(*outcome);
  return outcome && (known[claim] = *outcome);
}

void keep_proofs_in(std::function<std::string(c10::Device)> folder_for) { folder_of_proofs = std::move(folder_for); }

}  // namespace memkit::pieces
