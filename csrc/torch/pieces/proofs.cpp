#include "torch/pieces/proofs.h"

#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/hash.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/ops/bare_kernels.h"
#include "torch/ops/captured_call.h"

namespace memkit::pieces {
namespace {

auto& folder_of_proofs = *new std::function<std::string(c10::Device)>;

// So many of an operator's claims are tried when they first come up, if the caller can do without.
constexpr int kMostTrialsAtFirstSight = 64;

// A library may put kernels of its own in the place of torch's.
std::string origin_of_kernel(const c10::OperatorHandle& op, c10::Device device) {
  std::istringstream table(op.dumpComputedTable());
  for (std::string line; std::getline(table, line);)
    if (line.starts_with(device.is_cpu() ? "CPU:" : "CUDA:")) return line;
  return "";
}

class Entry {
 public:
  Entry(const c10::OperatorHandle& op, const std::string& claim, c10::Device device) {
    const std::filesystem::path folder = folder_of_proofs ? folder_of_proofs(device) : "";
    text_ = c10::str(folder.filename().string(), "\n", origin_of_kernel(op, device), "\n", claim, "\n");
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
  } catch (const c10::Error&) {
    outcome = false;  // The kernel refuses a tile, or the call itself, which then raises when it runs whole.
  }
  if (!device.is_cpu()) c10::getDeviceAllocator(device.type())->emptyCache();
  return outcome;
}

}  // namespace

bool prove(const c10::OperatorHandle& op, const std::string& shapes, c10::Device device, Trial trial,
           c10::function_ref<bool()> holds) {
  static auto& known = *new std::map<std::string, bool>;
  static auto& met_once = *new std::unordered_map<c10::OperatorHandle, std::set<size_t>>;
  if (Pretending::active) return true;
  const auto claim =
      c10::str(op.operator_name(), ";", shapes, at::get_num_threads(), ";", ops::BackendSettings::current().as_text());
  std::unique_lock lock(locks::residency);
  const size_t hash = std::hash<std::string>()(claim);
  auto& others = met_once[op];
  const bool has_come_up = others.erase(hash);
  if (const auto found = known.find(claim); found != known.end()) return found->second;
  const Entry entry(op, claim, device);
  if (const auto kept = entry.read()) return known[claim] = *kept;
  if (trial == Trial::kIfWorthIt && !has_come_up) {
    others.insert(hash);
    if (others.size() > kMostTrialsAtFirstSight) return false;
  }
  lock.unlock();
  const auto outcome = try_out(device, holds);
  if (!outcome) return false;
  lock.lock();
  entry.write(*outcome);
  return known[claim] = *outcome;
}

void keep_proofs_in(std::function<std::string(c10::Device)> folder_for) { folder_of_proofs = std::move(folder_for); }

}  // namespace memkit::pieces
