#include "torch/weights/offloader.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include "core/residency.h"
#include "torch/current_stream.h"
#include "torch/fork_safe_mutex.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/call.h"
#include "torch/modes.h"
#include "torch/pinned/driver.h"

namespace memkit::weights {
namespace {

// Kernels pick their code by alignment, so every weight gets as much as an allocator would give it.
constexpr size_t kAlignment = 256;

// Held through each operator on a managed weight.
ForkSafeMutex offload_mutex;

size_t padded(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

Offloader::Offloader(size_t budget, size_t prefetch, c10::Stream upload, std::shared_ptr<StableFile> scratch)
    : budget_(budget),
      prefetch_(prefetch),
      device_(upload.device()),
      process_(getpid()),
      backing_(upload, std::move(scratch)) {}

Offloader::~Offloader() {
  if (getpid() != process_) {
    reader_.release();  // Its thread is the parent's.
    return;
  }
  without_gil([&] { reader_.reset(); });
  try {
    // The allocator must not hand the memory on while another stream still reads it.
    c10::impl::VirtualGuardImpl backend(device_.type());
    for (auto stream : users_) {
      if (window_) backend.recordDataPtrOnStream(window_.data_ptr(), stream);
      for (const auto& weight : weights_)
        if (weight.kept && weight.bytes) backend.recordDataPtrOnStream(weight.bytes.data_ptr(), stream);
    }
  } catch (const c10::Error&) {
    // The device has shut down.
  }
}

std::vector<at::Tensor> Offloader::manage(const std::vector<at::Tensor>& tensors, const std::vector<size_t>& needs) {
  install_kernels();
  std::lock_guard lock(offload_mutex);
  backing_.load_after(current_stream(device_));
  std::unordered_map<const c10::StorageImpl*, c10::Storage> managed;
  std::vector<at::Tensor> result;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& source = tensors[i].unsafeGetTensorImpl()->unsafe_storage();
    auto& storage = managed[source.unsafeGetStorageImpl()];
    if (!storage) {
      std::optional<int64_t> slot;
      auto value = lazy::recipe_of(tensors[i]);
      if (!value || !value->device.is_cpu()) value = backing_.save(tensors[i].storage(), slot);
      storage = lazy::LazyStorage::managed_by(shared_from_this(), value->nbytes, device_);
      index_of_[storage.unsafeGetStorageImpl()] = weights_.size();
      weights_.push_back({storage.getWeakStorageImpl(), value, value->nbytes, 0});
      weights_.back().slot = slot;
    }
    auto& weight = weights_[index_of_[storage.unsafeGetStorageImpl()]];
    weight.need = std::max({weight.need, padded(weight.size), padded(needs[i])});
    result.push_back(lazy::adopt(Geometry::of(tensors[i]).over(storage)));
  }
  return result;
}

at::Tensor Offloader::release(const at::Tensor& tensor) {
  std::lock_guard lock(offload_mutex);
  auto* storage = lazy::LazyStorage::of(tensor);
  if (!storage || storage->manager().get() != this) return tensor;
  Weight& weight = weights_[index_of_.at(storage)];
  evict(weight);
  weight.slot.reset();  // It is the result's now.
  if (in_window_.empty()) drop_window();
  return lazy::make_lazy_tensor(Geometry::of(tensor), weight.value);
}

void Offloader::run(const lazy::Call& call, c10::function_ref<void()> body) {
  std::lock_guard lock(offload_mutex);
  std::vector<size_t> wanted;
  std::vector<lazy::LazyStorage*> storages;
  for (const auto& operand : call.operands) {
    auto* storage = lazy::LazyStorage::of(operand.tensor);
    if (!storage || storage->manager().get() != this || storage->is_lent()) continue;
    // Only a Python hook gets here from inside another operator, whose weights must stay where they are.
    if (running_) make_real(*storage);
    if (running_ || std::ranges::count(storages, storage)) continue;
    wanted.push_back(index_of_.at(storage));
    storages.push_back(storage);
  }
  if (wanted.empty()) return body();

  const auto stream = current_stream(device_);
  TORCH_CHECK(!pinned::is_capturing(stream), "offloaded weights move, so they cannot be used during graph capture.");
  if (!device_.is_cpu() && !std::ranges::count(users_, stream)) users_.push_back(stream);
  running_ = true;
  auto finish = c10::make_scope_exit([&] {
    running_ = false;
    for (size_t index : wanted) weights_[index].in_use = false;
    for (auto* storage : storages) storage->return_loan();
  });
  bring_in(wanted);
  read_ahead();
  for (size_t i = 0; i < wanted.size(); ++i) {
    await(weights_[wanted[i]]);
    storages[i]->lend({weights_[wanted[i]].bytes.mutable_data(), device_});
  }
  for (const auto& operand : call.operands)
    if (auto* storage = lazy::LazyStorage::of(operand.tensor); operand.written && index_of_.contains(storage))
      weights_[index_of_[storage]].written = true;
  body();
}

void Offloader::make_real(lazy::LazyStorage& storage) {
  if (storage.is_lent() && at::in_parallel_region()) return;
  std::lock_guard lock(offload_mutex);
  if (storage.has_bytes()) return;
  Weight& weight = weights_[index_of_.at(&storage)];
  evict(weight);
  auto bytes = lazy::allocate(weight.size, device_);
  backing_.load_after(current_stream(device_));
  without_gil([&] { backing_.load(weight.value, bytes); });
  storage.lend(std::move(bytes.mutable_data_ptr()));
  storage.keep_loan();
  weight.value.reset();
  weight.real = plan_is_stale_ = true;
}

void Offloader::replan() {
  const auto uses = order_.uses(weights_.size());
  std::vector<WeightUse> problem;
  size_t budget = budget_;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Weight& weight = weights_[i];
    const bool alive = !weight.storage.expired(), managed = alive && !weight.real;
    if (alive && weight.real) budget -= std::min(budget, weight.size);
    problem.push_back({managed ? weight.size : 0, managed ? weight.need : 0, uses[i]});
  }
  const auto plan = plan_residency(problem, budget, prefetch_);
  const bool resize = !window_ || window_.nbytes() != plan.window;
  for (size_t i = 0; i < weights_.size(); ++i) {
    Weight& weight = weights_[i];
    if (weight.kept != plan.kept[i] || (resize && !weight.kept) || weight.storage.expired()) evict(weight);
    weight.kept = plan.kept[i];
  }
  if (resize) {
    drop_window();
    window_ = lazy::allocate(plan.window, device_);
  }
  plan_is_stale_ = false;
}

void Offloader::drop_window() {
  if (window_)
    for (auto stream : users_) stream.synchronize();
  window_ = {};
  plan_is_stale_ = true;
}

void Offloader::bring_in(const std::vector<size_t>& wanted) {
  size_t bytes = 0, streamed = 0;
  for (size_t index : wanted) {
    const Weight& weight = weights_[index];
    bytes += weight.size;
    // Before the first plan, nothing is known to be streamed.
    streamed += weight.kept || !window_ ? 0 : padded(weight.size);
  }
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= budget_, "one operator needs ", wanted.size(),
                   " weights at once, and they exceed the budget of ", budget_,
                   " bytes. The smallest budget that works for it is ", bytes, " bytes.");
  for (size_t index : wanted) plan_is_stale_ |= order_.note(index);
  // A need counts only the streamed weights, so it grows whenever a plan turns out to stream more of them.
  while (plan_is_stale_ || streamed > window_.nbytes()) {
    for (size_t index : wanted)
      if (!weights_[index].kept) weights_[index].need = std::max(weights_[index].need, streamed);
    replan();
    streamed = 0;
    for (size_t index : wanted) streamed += weights_[index].kept ? 0 : padded(weights_[index].size);
  }
  for (size_t index : wanted) weights_[index].in_use = true, weights_[index].last_use = ++clock_;
  auto place_all = [&] { return std::ranges::all_of(wanted, [&](size_t index) { return place(index, true); }); };
  if (place_all()) return;
  // Its own weights have split the window. In an empty one they fit.
  while (!in_window_.empty()) evict(weights_[in_window_.begin()->second]);
  const bool placed = place_all();
  TORCH_INTERNAL_ASSERT(placed);
}

void Offloader::read_ahead() {
  size_t found = 0;
  if (prefetch_ == 0 || getpid() != process_) return;
  order_.predict([&](size_t index) {
    Weight& weight = weights_[index];
    if (weight.real || weight.kept || weight.in_use) return true;
    // As if it had just been used, so that reading further ahead does not push it out again.
    weight.last_use = clock_;
    return place(index, /*urgent=*/false) && ++found < prefetch_;
  });
}

// Finds memory for the weight and, unless it is needed now, starts reading it.
bool Offloader::place(size_t index, bool urgent) {
  Weight& weight = weights_[index];
  if (weight.bytes) return true;
  if (weight.kept) {
    weight.bytes = lazy::allocate(weight.size, device_);
  } else {
    auto gap = find_gap(weight.size);
    for (; !gap; gap = find_gap(weight.size)) {
      Weight* oldest = nullptr;
      for (auto [offset, other] : in_window_) {
        Weight& candidate = weights_[other];
        bool movable = !candidate.in_use && (urgent || candidate.last_use < clock_);
        if (movable && (!oldest || candidate.last_use < oldest->last_use)) oldest = &candidate;
      }
      if (!oldest) return false;
      evict(*oldest);
    }
    in_window_[*gap] = index;
    weight.bytes = {
        c10::Storage::use_byte_size_t{}, weight.size, {static_cast<char*>(window_.mutable_data()) + *gap, device_}};
  }
  order_loads();
  auto load = [this, value = weight.value, bytes = weight.bytes] { backing_.load(value, bytes); };
  if (urgent) {
    weight.arrival = std::async(std::launch::deferred, load);
  } else {
    auto task = std::make_shared<std::packaged_task<void()>>(load);
    weight.arrival = task->get_future();
    reader_->run([task] { (*task)(); });
  }
  return true;
}

// The second weight goes to the far end, so that two that take turns leave the rest in one piece.
std::optional<size_t> Offloader::find_gap(size_t size) const {
  size_t begin = 0;
  for (auto [offset, index] : in_window_) {
    if (offset - begin >= size) return begin;
    begin = offset + padded(weights_[index].size);
  }
  if (begin + size > window_.nbytes()) return std::nullopt;
  return in_window_.size() == 1 ? (window_.nbytes() - size) / kAlignment * kAlignment : begin;
}

void Offloader::order_loads() const {
  for (auto stream : users_) backing_.load_after(stream);
}

void Offloader::await(Weight& weight) {
  if (!weight.arrival.valid()) return;
  if (getpid() != process_) {
    new std::future<void>(std::move(weight.arrival));  // Nobody in this process will ever finish it.
    weight.arrival = std::async(std::launch::deferred, [&] { backing_.load(weight.value, weight.bytes); });
  }
  try {
    without_gil([&] { weight.arrival.get(); });
  } catch (...) {
    evict(weight);
    throw;
  }
}

void Offloader::evict(Weight& weight) {
  if (!weight.bytes) return;
  auto& arrival = weight.arrival;
  if (arrival.valid() && getpid() == process_ &&
      arrival.wait_for(std::chrono::seconds(0)) == std::future_status::timeout)
    without_gil([&] { arrival.wait(); });
  arrival = {};
  if (weight.written && !weight.storage.expired()) {
    order_loads();
    weight.value = backing_.save(weight.bytes, weight.slot);
  }
  if (weight.kept)
    for (auto stream : users_) stream.synchronize();
  std::erase_if(in_window_, [&](auto entry) { return &weights_[entry.second] == &weight; });
  weight.written = false;
  weight.bytes = {};
}

}  // namespace memkit::weights
