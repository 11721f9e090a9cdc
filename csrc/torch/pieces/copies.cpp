#include "torch/pieces/copies.h"

#include <ATen/ops/empty.h>

#include "torch/current_stream.h"
#include "torch/pieces/proofs.h"

namespace memkit::pieces {
namespace {

c10::Storage bytes_of(const at::Tensor& dense) {
  auto pointer = c10::InefficientStdFunctionContext::makeDataPtr(
      const_cast<void*>(dense.const_data_ptr()), [dense](void*) {}, dense.device());
  return {c10::Storage::use_byte_size_t{}, dense.nbytes(), std::move(pointer)};
}

}  // namespace

tiers::Stored new_home(size_t nbytes, c10::Device device, const std::string& folder) {
  if (Pretending::active) return {std::make_shared<lazy::Value>(nbytes, c10::kCPU)};
  return tiers::Engine::of(device).new_home(nbytes, 0, folder);
}

lazy::Window new_window(Range range, c10::Device device) {
  const int64_t begin = range.begin - range.begin % kWidestLoadBytes;
  return {at::empty({int64_t(range.end) - begin}, at::TensorOptions(c10::kByte).device(device)).storage(), -begin};
}

Storing::Storing(tiers::Stored& home, c10::Device device, size_t lag) : home_(home), mover_(device, {}) {
  mover_.allow_leaving(device.is_cpu() ? 0 : lag);
}

Storing::~Storing() {
  try {
    mover_.allow_leaving(0);
  } catch (const c10::Error&) {
    // The device has failed, which the next operator reports.
  }
}

void Storing::add(size_t offset, const at::Tensor& dense) {
  if (Pretending::active) return;
  tiers::Buffer buffer{.resident = bytes_of(dense), .owner = current_stream(dense.device())};
  mover_.write_part(buffer, home_, offset);
  mover_.release(buffer);
}

Loading::Loading(const tiers::Stored& home, size_t offset, at::Tensor target)
    : offset(offset), dense(std::move(target)), stream(current_stream(dense.device())) {
  if (Pretending::active) return;
  auto& engine = tiers::Engine::of(dense.device());
  arrival_ = engine.fetch(home, bytes_of(dense), {tiers::Transfer::end_of(stream)}, /*urgent=*/true, offset);
}

Loading::~Loading() {
  try {
    arrival_.order_before_unless_failed(stream);
  } catch (const c10::Error&) {
    // The device has shut down, or belongs to the parent process.
  }
}

const at::Tensor& Loading::finish() const { return arrival_.order_before(stream), dense; }

}  // namespace memkit::pieces
