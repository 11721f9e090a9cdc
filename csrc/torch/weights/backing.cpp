#include "torch/weights/backing.h"

#include <c10/core/StreamGuard.h>

#include "torch/event.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/evaluate.h"
#include "torch/lazy/tensor.h"
#include "torch/modes.h"
#include "torch/pinned/host_allocator.h"

namespace memkit::weights {

at::Tensor tensor_in_file(std::shared_ptr<StableFile> file, int64_t offset, size_t nbytes, const Geometry& geometry) {
  TORCH_CHECK(geometry.footprint().end <= nbytes, "a stored tensor reaches past the end of its storage.");
  install_kernels();
  auto value = std::make_shared<lazy::Value>(nbytes, c10::kCPU);
  value->file = std::move(file);
  value->file_offset = offset;
  return lazy::make_lazy_tensor(geometry, std::move(value));
}

void Backing::load_after(c10::Stream stream) const {
  if (stream.device().is_cpu()) return;
  Event(stream).block(upload_);
}

void Backing::load(const lazy::ValuePtr& value, const c10::Storage& into) const {
  lazy::BareKernels bare;
  c10::StreamGuard guard(upload_);
  const Range whole{0, value->nbytes};
  const bool direct = into.device() == value->device;
  // With no step, `bytes` is the value itself and not a cache entry, so it needs no lock.
  c10::Storage host = !value->step && !direct ? value->bytes : c10::Storage();
  if (!host) {
    host = direct ? into : lazy::allocate(whole.end, c10::kCPU, pinned::role_allocator());
    lazy::RecipeLock lock;
    lazy::evaluate(value, whole, host, /*may_cache=*/false);
  }
  if (!direct) lazy::copy_bytes(host, into, whole);
  if (!upload_.device().is_cpu()) upload_.synchronize();
}

lazy::ValuePtr Backing::save(const c10::Storage& bytes, std::optional<int64_t>& slot) {
  lazy::BareKernels bare;
  auto value = std::make_shared<lazy::Value>(bytes.nbytes(), c10::kCPU);
  if (!upload_.device().is_cpu()) {
    value->bytes = lazy::allocate(value->nbytes, c10::kCPU, pinned::role_allocator());
    c10::StreamGuard guard(upload_);
    lazy::copy_bytes(bytes, value->bytes, {0, value->nbytes});
    return value;
  }
  if (!slot) slot = std::exchange(scratch_size_, scratch_size_ + value->nbytes);
  scratch_->write(bytes.data(), value->nbytes, *slot);
  value->file = scratch_;
  value->file_offset = *slot;
  return value;
}

}  // namespace memkit::weights
