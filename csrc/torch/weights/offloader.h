// Keeps at most a budget of weights resident. The rest are lazy, and go back to being lazy after use.
//
// Some weights are kept for good. The others pass through one reused buffer, the window, and are read ahead on a
// thread in the order of the last pass. Bytes are only ever lent for one operator: whoever takes a raw address may
// keep or write it, so that weight becomes an ordinary tensor.
#pragma once

#include <c10/core/thread_pool.h>

#include <future>
#include <unordered_map>

#include "core/use_order.h"
#include "torch/lazy/tensor.h"
#include "torch/weights/backing.h"

namespace memkit::weights {

class Offloader final : public lazy::Manager, public std::enable_shared_from_this<Offloader> {
 public:
  // `upload` is a stream of the device that the weights are used on.
  Offloader(size_t budget, size_t prefetch, c10::Stream upload, std::shared_ptr<StableFile> scratch);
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
    lazy::ValuePtr value;
    size_t size, need;
    bool kept = false, real = false, written = false, in_use = false;
    c10::Storage bytes{};  // While it is resident, or on its way.
    std::future<void> arrival{};
    uint64_t last_use = 0;
    std::optional<int64_t> slot{};
  };

  void replan();
  void drop_window();
  void bring_in(const std::vector<size_t>& wanted);
  void read_ahead();
  bool place(size_t index, bool urgent);
  std::optional<size_t> find_gap(size_t size) const;
  void order_loads() const;
  void await(Weight& weight);
  void evict(Weight& weight);

  const size_t budget_, prefetch_;
  const c10::Device device_;
  const pid_t process_;
  Backing backing_;
  std::vector<Weight> weights_;
  std::unordered_map<const c10::StorageImpl*, size_t> index_of_;
  UseOrder order_;
  c10::Storage window_;
  std::map<size_t, size_t> in_window_;  // Weights by offset.
  std::vector<c10::Stream> users_;
  uint64_t clock_ = 0;
  bool plan_is_stale_ = true, running_ = false;
  std::unique_ptr<c10::ThreadPool> reader_ = std::make_unique<c10::ThreadPool>(1);
};

}  // namespace memkit::weights
