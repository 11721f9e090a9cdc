#include "torch/lazy/eager.h"

#include <c10/util/ScopeExit.h>

#include <list>
#include <map>

#include "torch/compat.h"

namespace memkit::lazy {
namespace {

constexpr size_t kSmallestSlicedStorage = 1 << 20;

bool reads_only_its_elements(Kind kind) {
  return kind == Kind::kReader || kind == Kind::kCopy || kind == Kind::kArithmetic || kind == Kind::kPointwise ||
         kind == Kind::kRunTwice;
}

class TemporaryBytes {
 public:
  TemporaryBytes(const at::Tensor& tensor, Range range, bool may_be_written)
      : hold_(tensor.unsafeGetTensorImpl()->unsafe_storage()), storage_(*LazyStorage::of(tensor)), range_(range) {
    // With a second reference to the value, evaluation knows that the recipe lives on.
    ValuePtr kept = storage_.value();
    storage_.attach(range);
    owners_ = owners();
    if (may_be_written) digest_ = digest();
  }
  TemporaryBytes(const TemporaryBytes&) = delete;
  ~TemporaryBytes() {
    if (!kept_) storage_.drop_bytes();
  }

  void keep() {
    storage_.keep_bytes();
    kept_ = true;
  }

  // An alias that the operator made has no guard, and some operators write without saying so, as batch_norm does.
  void keep_if_needed() {
    if (owners() <= owners_ && (!digest_ || *digest_ == digest())) return;
    if (range_.size() < storage_.nbytes()) {
      storage_.drop_bytes();
      storage_.attach({0, storage_.nbytes()});
    }
    keep();
  }

 private:
  // A kernel that is written in Python may leave a storage object behind, which nothing refers to.
  size_t owners() const { return compat::count_owners(hold_) + compat::is_referred_to_by_python(storage_); }

  size_t digest() const {
    BareKernels bare;
    const auto bytes = Geometry::contiguous({int64_t(range_.end)}, c10::kByte).over(hold_).cpu();
    return std::hash<std::string_view>()({static_cast<const char*>(bytes.const_data_ptr()), range_.end});
  }

  c10::Storage hold_;
  LazyStorage& storage_;
  Range range_;
  size_t owners_;
  std::optional<size_t> digest_;
  bool kept_ = false;
};

struct Need {
  const Operand* operand;
  Range range;
  bool written = false;
};

bool should_stay_lazy(const Call& call, const LazyStorage& storage, const Need& need, bool inside_block) {
  if (need.written || call.kind == Kind::kReal || storage.recomputed_too_often()) return false;
  if (inside_block) return true;
  // Only the CPU can compute a part alone.
  return storage.device().is_cpu() && storage.nbytes() >= kSmallestSlicedStorage &&
         need.range.size() <= storage.nbytes() / 2;
}

}  // namespace

void run_for_real(const Call& call, bool inside_block) {
  // Offloaded weights have their bytes already, and the thread that reads the next ones holds the lock meanwhile.
  if (std::ranges::none_of(call.operands, &Operand::has_recipe)) return call.run();
  std::optional<RecipeLock> lock(std::in_place);
  const bool trusted = reads_only_its_elements(call.kind);
  const Operand* overwritten = call.overwrites_whole_storage() ? call.target() : nullptr;
  std::map<LazyStorage*, Need> needs;
  for (const auto& operand : call.operands) {
    auto* storage = operand.lazy();
    if (!storage || &operand == overwritten) continue;
    auto& need = needs.try_emplace(storage, &operand).first->second;
    Range read = Geometry::of(operand.tensor).footprint();
    // An empty range would mean "uninitialized, but allocated whole".
    need.range = need.range.hull(!trusted ? Range{0, storage->nbytes()} : read.empty() ? Range{0, 1} : read);
    need.written |= operand.written;
  }

  std::list<TemporaryBytes> temporaries;
  for (auto& [storage, need] : needs) {
    if (should_stay_lazy(call, *storage, need, inside_block)) {
      temporaries.emplace_back(need.operand->tensor, need.range, !trusted);
    } else {
      storage->materialize();
    }
  }
  // The recipe goes only once the overwrite has succeeded, so a failed one leaves the old value.
  std::optional<TemporaryBytes> blank;
  if (overwritten) blank.emplace(overwritten->tensor, Range{}, false);
  if (temporaries.empty() && !blank) lock.reset();

  // With the key, what the operator calls in turn would be boxed, and a few kernels compare their arguments' addresses.
  for (const auto& operand : call.operands)
    if (!operand.is_managed()) remove_key(operand.tensor);
  auto restore_keys = c10::make_scope_exit([&] {
    for (const auto& operand : call.operands) update_key(operand.tensor);
  });
  call.run();
  if (blank) blank->keep();
  for (; !temporaries.empty(); temporaries.pop_front()) temporaries.front().keep_if_needed();
}

}  // namespace memkit::lazy
