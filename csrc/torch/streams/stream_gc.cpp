// Operators are watched through a record-function callback, because even a pass-through dispatch mode changes the
// bits of some results and makes torch.compile skip the frame.
#include "torch/streams/stream_gc.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "torch/compat.h"
#include "torch/current_stream.h"
#include "torch/lazy/tensor.h"
#include "torch/streams/pending.h"
#include "torch/writes/watch.h"

namespace memkit::streams {

struct Context : c10::DebugInfoBase {
  int depth = 0;
  at::CallbackHandle callback = 0;
  std::shared_ptr<Pending> pending;  // Of the innermost block that has a bound.
};

namespace {

constexpr auto kFreedMessage = "this tensor's memory was given back by memkit.free(), so it cannot be used.";

// Debug info is the thread state that follows autograd onto its own threads.
#if MEMKIT_TORCH_AT_LEAST(2, 13)
constexpr std::string_view kInfoName = "torch_memkit.stream_safe";
constexpr c10::DebugInfoKind kInfoKind(&kInfoName);
#else
constexpr auto kInfoKind = c10::DebugInfoKind::TEST_INFO_2;
#endif

Context* innermost() { return static_cast<Context*>(c10::ThreadLocalDebugInfo::get(kInfoKind)); }

Pending* innermost_pending() {
  auto* context = innermost();
  return context ? context->pending.get() : nullptr;
}

// Null for what has no bytes on a device: host, meta, sparse, wrapper, lazy and freed tensors.
const c10::Storage* device_storage(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage || storage.device_type() == c10::kCPU || storage.device_type() == c10::kMeta) return nullptr;
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() ? &storage : nullptr;
}

void record_device_use(const c10::Storage& storage, c10::Stream stream, Pending* pending) {
  if (!pending || !pending->note_use(storage, stream)) writes::record_stream(storage, stream);
}

void record_inputs(const c10::IValue& input, Pending* pending) {
  if (input.isList()) {
    for (const auto& item : input.toListRef()) record_inputs(item, pending);
  } else if (const auto* storage = input.isTensor() ? device_storage(input.toTensor()) : nullptr) {
    record_device_use(*storage, current_stream(storage->device()), pending);
  }
}

// Pinned inputs need nothing here: torch's copy path records them itself.
std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  auto* pending = innermost_pending();
  if (pending) pending->collect();
  for (const auto& input : call.inputs()) record_inputs(input, pending);
  return nullptr;
}

}  // namespace

void record_stream(const at::Tensor& tensor, std::optional<c10::Stream> stream) {
  lazy::materialize(tensor);
  if (const auto* storage = device_storage(tensor))
    return record_device_use(*storage, stream ? *stream : current_stream(storage->device()), innermost_pending());
  if (!tensor.is_cpu() || !tensor.has_storage() || !tensor.is_pinned()) return;
  if (!stream) stream = at::accelerator::getCurrentStream(at::accelerator::getDeviceIndex());
  const auto& data = tensor.storage().data_ptr();
  if (auto* allocator = at::getHostAllocator(stream->device_type()))
    allocator->record_event(data.get(), data.get_context(), *stream);
}

void free_storage(const at::Tensor& tensor) {
  auto& storage = *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (auto* unborn = lazy::LazyStorage::of(tensor)) {
    lazy::RecipeLock lock;
    unborn->keep_bytes();
  }
  // Work that reads it may have just been queued here, on another stream than its own.
  if (const auto* on_device = device_storage(tensor))
    record_device_use(*on_device, current_stream(storage.device()), innermost_pending());
  // The bytes move to a storage of their own, which dies here unless a bound has to keep it.
  c10::Storage bytes(c10::Storage::use_byte_size_t{}, storage.nbytes(),
                     storage.set_data_ptr(c10::DataPtr(nullptr, storage.device())));
  storage.set_nbytes(0);
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(kFreedMessage);
  if (auto* pending = innermost_pending()) pending->replace(storage, std::move(bytes));
}

StreamSafe::StreamSafe(std::optional<size_t> max_pending) {
  if (!innermost()) c10::ThreadLocalDebugInfo::_push(kInfoKind, std::make_shared<Context>());
  context_ = innermost();
  outer_pending_ = context_->pending;
  if (max_pending) context_->pending = std::make_shared<Pending>(*max_pending);
  if (context_->depth++ > 0) return;
  context_->callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(&before_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

StreamSafe::~StreamSafe() {
  context_->pending = std::move(outer_pending_);
  if (--context_->depth > 0) return;
  at::removeCallback(context_->callback);
  try {
    c10::ThreadLocalDebugInfo::_pop(kInfoKind);
  } catch (const c10::Error&) {
    // A profiler that started inside the block is still on top. The idle context below it serves the next block.
  }
}

}  // namespace memkit::streams
