#include "torch/pieces/ports.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "torch/current_stream.h"
#include "torch/lazy/buffers.h"
#include "torch/pool/lock.h"

namespace memkit::pieces {
namespace {

// The tile's own storage if that holds just the packed part, and otherwise a copy that does.
c10::Storage packed_bytes(const Part& part, const at::Tensor& tile) {
  const auto& [sizes, strides, offset, dtype] = part.packed;
  if (tile.storage().nbytes() == part.nbytes() && lie_alike(tile, part.packed.over(tile.storage())))
    return tile.storage();
  return at::empty_strided(sizes, strides, tile.options()).copy_(tile).storage();
}

}  // namespace

size_t misalignment_of(const c10::Storage& storage) {
  const auto* lazy = lazy::LazyStorage::of(storage);
  return !storage.device().is_cpu() ? 0 : lazy ? lazy->misalignment() : lazy::misalignment_of(storage);
}

at::Tensor empty_tile(const Part& part, c10::Device device) {
  auto geometry = part.packed;
  const size_t start = part.runs.is_one() ? part.runs.offset : 0;
  geometry.offset = start % lazy::alignment_on(device) / geometry.itemsize();
  const int64_t elements = geometry.footprint().end / geometry.itemsize();
  return geometry.over(at::empty({elements}, at::TensorOptions(geometry.dtype).device(device)).storage());
}

at::Tensor TensorPort::take(const Part& part) {
  if (part.runs.is_one()) {
    auto geometry = part.packed;
    geometry.offset = part.nbytes() > 0 ? part.place.offset : 0;
    return lazy::guarded_if_lazy(geometry.over(storage_));
  }
  const auto tile = empty_tile(part, storage_.device());
  if (reads_) without_repeats(tile).copy_(without_repeats(lazy::guarded_if_lazy(part.place.over(storage_))));
  return tile;
}

void TensorPort::give(const Part& part, const at::Tensor& tile) {
  if (writes_ && lazy::storage_of(tile).unsafeGetStorageImpl() != storage_.unsafeGetStorageImpl())
    lazy::guarded_if_lazy(part.place.over(storage_)).copy_(tile);
}

HomePort::~HomePort() try {
  pool::Lock lock;
  account_.mover().release(current_);
  account_.mover().release(next_);
} catch (const c10::Error&) {
  return;  // The device has failed, which the next operator reports.
}

void HomePort::prepare(const Part& part) {
  if (part.nbytes() == 0) return;
  pool::Lock lock;
  next_ = account_.new_part(from_, part.runs, part.nbytes(), reads_, /*urgent=*/false);
}

at::Tensor HomePort::take(const Part& part) {
  if (part.nbytes() == 0) return empty_tile(part, account_.device());
  next_.arrival.wait_for_host();
  pool::Lock lock;
  current_ = std::exchange(next_, {});
  account_.mover().use(current_, current_stream(account_.device()));
  return part.packed.over(current_.resident);
}

void HomePort::give(const Part& part, const at::Tensor& tile) {
  const auto result = to_ && !current_.resident ? packed_bytes(part, tile) : c10::Storage();
  pool::Lock lock;
  auto& mover = account_.mover();
  if (result) current_ = {.resident = result, .owner = current_stream(account_.device())};
  // A result's block counts as leaving from here on. One that the account has not counted must not linger.
  const bool may_linger = !result || account_.forget_block(pool::block_of(result));
  if (to_) mover.write_part(current_, *to_, part.runs);
  mover.allow_leaving(account_.limit());
  mover.release(current_);
  const int64_t spare = account_.target() - account_.used() + mover.leaving_bytes();
  mover.allow_leaving(may_linger ? std::max<int64_t>(spare, 0) : 0);
}

}  // namespace memkit::pieces
