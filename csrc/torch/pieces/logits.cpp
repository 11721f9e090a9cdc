#include "torch/pieces/logits.h"

#include <ATen/ops/empty.h>

#include "torch/current_stream.h"
#include "torch/locks.h"
#include "torch/pieces/proofs.h"
#include "torch/pool/account.h"
#include "torch/pool/scope.h"

namespace memkit::pieces {

// While tiles are read in order, the next one arrives as this one is computed.
lazy::Window Logits::window(Range range) {
  if (whole.defined()) return {whole.storage()};
  if (product && product->is_overused()) {
    auto home = new_home();
    product->store_in(home);
    away = home, product.reset();
  }
  if (product) return product->window(range);
  auto start = [&](size_t begin, size_t end) {
    begin -= begin % kWidestLoadBytes;
    const auto bytes = at::empty({int64_t(end - begin)}, at::TensorOptions(c10::kByte).device(device));
    return std::make_unique<Loading>(away, begin, bytes);
  };
  std::lock_guard lock(locks::residency);
  auto loading = std::exchange(ahead_, nullptr);
  if (!loading || !Range{loading->offset, loading->offset + loading->dense.nbytes()}.contains(range) ||
      loading->stream != current_stream(device))
    loading = nullptr, loading = start(range.begin, range.end);
  const size_t tile = tiles().largest() * row_bytes();
  if (std::exchange(latest_end_, range.end) == range.begin && range.end < nbytes() && !device.is_cpu() &&
      range.size() <= tile)
    ahead_ = start(range.end, std::min(range.end + tile, nbytes()));
  return {loading->finish().storage(), -int64_t(loading->offset)};
}

at::Tensor Logits::give_up_whole() {
  if (tensors > 1) store_whole();
  return std::exchange(whole, {});
}

void Logits::store_whole() {
  auto home = new_home();
  Storing(home, device, /*lag=*/0).add(0, whole);
  away = home;
}

const void* Logits::idle_block() const {
  const bool is_idle = whole.defined() && whole.use_count() == 1 && whole.storage().use_count() == 1;
  return is_idle ? pool::block_of(whole.storage()) : nullptr;
}

void Logits::evict() {
  Pretending pretending(account->mover().is_dry());
  store_whole();
  whole.reset();
}

}  // namespace memkit::pieces
