// A lazy tensor is an ordinary strided tensor over a storage that has a recipe in place of its bytes.
//
// Three things stand between a reader and the missing bytes. Operators see a dispatch key on the tensor. Code that
// bypasses the dispatcher asks the TensorImpl for its storage, and our subclass computes it then. Behind both, the
// storage throws on access, so a path that neither covers is an exception and never a null pointer.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>

#include "core/thread_flag.h"
#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// Holds `locks::recipes`.
class RecipeLock {
 public:
  RecipeLock();
  RecipeLock(const RecipeLock&) = delete;
  ~RecipeLock();

  static bool held_by_this_thread();
};

struct Call;
class LazyStorage;

// What a provider keeps for one of its storages.
struct Contents {};

// A tensor through which code outside the dispatcher is asking for a storage or its address.
struct Asker {
  std::shared_ptr<void>& lease;    // The tensor keeps this for as long as it has the storage.
  uint64_t serial;                 // Guarded tensors are numbered in the order of their making.
  bool outlives_operator = false;  // It is an operator's result, and cannot be guarded.
};
uint64_t next_tensor_serial();

// Supplies the bytes of storages that have no recipe of their own and go back to being lazy after each use.
class Provider {
 public:
  virtual ~Provider() = default;
  // Runs `body` while its storages among the call's operands have their bytes.
  virtual void run(const Call& call, c10::function_ref<void()> body) = 0;
  // Gives the storage its bytes for good.
  virtual void make_real(LazyStorage& storage) = 0;
  // Gives the storage its bytes, at least for as long as the asking tensor has it.
  virtual void give_address(LazyStorage& storage, Asker) { make_real(storage); }
  // Whether a tensor that cannot guard the storage is given its address, and not its bytes for good.
  virtual bool lends_to_any_tensor(LazyStorage&) const { return false; }
  // Before that, it may carry out an ATen operator in a way of its own, and return true.
  virtual bool takes_over(const Call& call) = 0;
  // The storage has died. This comes on any thread, under any lock.
  virtual void forget(LazyStorage&) noexcept {}
  // Whether its storages can have their bytes for any operator, and so pass for ordinary ones.
  virtual bool offloads() const = 0;
};

class LazyStorage final : public c10::StorageImpl {
 public:
  // `pinned` is the allocator of the stream role, if there is one.
  LazyStorage(ValuePtr value, c10::Allocator* pinned);
  static c10::Storage provided_by(std::shared_ptr<Provider> provider, size_t nbytes, c10::Device device,
                                  size_t misalignment);
  ~LazyStorage() override { count_as_lazy(0); }
  void release_resources() override;

  // Of all the storages that have no bytes now. Takes no lock.
  static int64_t total_bytes() { return total_bytes_; }

  // The tensor's storage if that is not real yet. Touches nothing.
  static LazyStorage* of(const c10::Storage& storage);
  static LazyStorage* of(const c10::TensorImpl& tensor) { return of(tensor.unsafe_storage()); }
  static LazyStorage* of(const at::TensorBase& tensor) { return of(*tensor.unsafeGetTensorImpl()); }

  void materialize();
  bool will_be_pinned() const { return pinned_; }

  const std::shared_ptr<Provider>& provider() const { return provider_; }
  const std::shared_ptr<Contents>& contents() const { return contents_; }
  // The count of guarded tensors over it. Any other owner would read its bytes without asking.
  int guards() const { return guards_; }
  void count_guards(int change) { guards_ += change; }

  // The rest need the recipe lock, or the provider's.
  bool has_temporary_bytes() const { return state_ == State::kTemporary; }
  bool has_bytes() const { return state_ != State::kLazy; }
  const ValuePtr& value() const { return value_; }
  void set_value(ValuePtr value) { value_ = std::move(value); }
  // With no provider, it is computed from `value` again.
  void hand_over(std::shared_ptr<Provider> provider, ValuePtr value) {
    provider_ = std::move(provider), value_ = std::move(value);
  }
  void set_contents(std::shared_ptr<Contents> contents) { contents_ = std::move(contents); }
  size_t misalignment() const { return value_->misalignment; }

  // Gives the storage `range` of its bytes, for one operator, while it keeps its recipe. With an empty range
  // the memory is whole but uninitialized. It ends with `keep_bytes` or `drop_bytes`.
  void attach(Range range);
  void attach(c10::DataPtr bytes);
  void keep_bytes();
  void drop_bytes();
  // Whether so much has been computed and thrown away that the storage had better be real.
  bool recomputed_too_often() const;

 private:
  enum class State { kLazy, kTemporary, kReal };

  void forbid_access();
  void count_as_lazy(int64_t nbytes) { total_bytes_ += nbytes - std::exchange(counted_bytes_, nbytes); }

  static inline std::atomic<int64_t> total_bytes_ = 0;
  int64_t counted_bytes_ = 0;
  std::atomic<State> state_{State::kLazy};
  ValuePtr value_;
  std::shared_ptr<Provider> provider_;
  std::shared_ptr<Contents> contents_;
  std::atomic<int> guards_ = 0;
  const bool pinned_;
  const c10::Stream home_stream_;
  size_t recomputed_bytes_ = 0;
};

// The tensor's storage, whether it has bytes or not. `Tensor::storage` would give a lazy one its bytes.
inline const c10::Storage& storage_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

// Whether it is on the CPU, in memory that torch has not allocated: an array's, or a mapped file's.
bool has_foreign_memory(const at::Tensor& tensor);

// Whether its storage has a provider.
inline bool is_managed(const at::TensorBase& tensor) {
  auto* storage = LazyStorage::of(tensor);
  return storage && storage->provider();
}

inline bool is_offloaded(const at::TensorBase& tensor) {
  return is_managed(tensor) && LazyStorage::of(tensor)->provider()->offloads();
}

at::Tensor make_lazy_tensor(const Geometry& geometry, ValuePtr value, c10::Allocator* pinned = nullptr);

// All of a storage, which may be lazy.
at::Tensor bytes_of(const c10::Storage& storage);

// The recipe of the tensor's whole storage, or null if it has none.
ValuePtr recipe_of(const at::TensorBase& tensor);

// A tensor that can stand guard over a lazy storage, made from `plain`'s metadata. It takes the autograd state away.
// With `storage`, it lies over that in the place of `plain`'s own.
at::Tensor guarded_twin(const at::Tensor& plain, c10::Storage storage = {});

// Whether the tensor's class can stand guard over a lazy storage.
bool can_be_lazy(const at::TensorBase& tensor);

// Takes a view that torch has just made, and returns it as a guarded tensor if its storage is lazy.
at::Tensor guarded_if_lazy(at::Tensor view);

// Ends the lease that the tensor has on its storage's address, when the taker is known to be done.
void end_address_lease(const at::TensorBase& tensor);

// Gives the tensor the dispatch key if its storage is lazy, and takes the key away if not.
void update_key(const at::TensorBase& tensor);
void remove_key(const at::TensorBase& tensor);

void materialize(const at::TensorBase& tensor);

// While set, asking a tensor for its storage computes nothing. For operators that handle only metadata.
using MetadataOnly = ThreadFlag<struct MetadataOnlyName>;

}  // namespace memkit::lazy
