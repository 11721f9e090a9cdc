// Keeps at most a budget of weights resident. The rest are lazy, and go back to being lazy after use.
//
// Some weights are kept for good. The others pass through one reused buffer, the window, and are fetched ahead in the
// order of the last pass. A weight has its bytes only for one operator at a time: whoever takes a raw address may keep
// or write it, so that weight becomes an ordinary tensor.
#pragma once

#include <unordered_map>

#include "core/use_order.h"
#include "torch/lazy/tensor.h"
#include "torch/residency/manager.h"

namespace memkit::weights {

class Offloader final : public lazy::Provider, public std::enable_shared_from_this<Offloader> {
 public:
  // With `may_cache`, weights that are read again and again are copied to a scratch file, from which they can be
  // mapped.
  Offloader(c10::Device device, size_t budget, size_t prefetch, bool may_cache);
  ~Offloader() override;

  // Managed tensors with the values of `tensors`, which do not change. `needs` are the bytes that each is used with.
  std::vector<at::Tensor> manage(const std::vector<at::Tensor>& tensors, const std::vector<size_t>& needs);
  // An ordinary lazy tensor on the host with a managed one's value. Any other is returned as it is.
  at::Tensor release(const at::Tensor& tensor);

  void run(const lazy::Call& call, c10::function_ref<void()> body) override;
  void make_real(lazy::LazyStorage& storage) override;

 private:
  struct Weight {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    residency::Buffer buffer;
    size_t size, need = 0;
    bool kept = false, real = false, in_use = false;
    bool last_fetch_used = false;  // So its bytes have arrived.
    uint64_t last_use = 0;
    int fetches = 0;
    std::optional<size_t> offset{};  // In the window.
  };

  transfer::Stored first_home(const at::Tensor& tensor);
  void replan();
  void drop_window();
  void bring_in(const std::vector<size_t>& wanted);
  void prefetch();
  bool place(size_t index, bool urgent);
  std::optional<size_t> find_gap(size_t size) const;
  void fetch_into_window(Weight& weight, bool urgent);
  void discard_unused_pages();
  void evict(Weight& weight);
  void cache(Weight& weight);

  const c10::Device device_;
  const residency::Manager manager_;
  residency::Budget budget_;
  const size_t prefetch_;
  bool may_cache_;
  std::vector<Weight> weights_;
  std::unordered_map<const c10::StorageImpl*, size_t> index_of_;
  UseOrder order_;
  residency::Buffer window_;
  std::map<size_t, size_t> in_window_;  // Weights by offset.
  uint64_t clock_ = 0;
  bool plan_is_stale_ = true, running_ = false, window_is_touched_ = false;
};

}  // namespace memkit::weights
