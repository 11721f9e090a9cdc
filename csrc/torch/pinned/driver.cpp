#include "torch/pinned/driver.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>

#include "core/forks.h"

namespace memkit::pinned {
namespace {

constexpr unsigned kRegisterPortable = 1;  // Pinned for every device, and not only the current one.

// Torch loads the CUDA runtime globally. A null result means another backend, which torch's allocator then serves.
template <class... Arguments>
bool runtime_call(const char* name, Arguments... arguments) {
  auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (!function) return false;
  if (function(arguments...) == 0) return true;
  // Or else the next kernel launch would report this error as its own.
  reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cudaGetLastError"))();
  return false;
}

template <class... Arguments>
bool call_under_context(const char* name, Arguments... arguments) noexcept try {
  c10::DeviceGuard guard(device_with_context());
  return runtime_call(name, arguments...);
} catch (const std::exception&) {
  return false;
}

class CudaPageLock final : public PageLock {
  bool lock(void* memory, size_t size) noexcept override {
    return call_under_context("cudaHostRegister", memory, size, kRegisterPortable);
  }
  void unlock(void* memory) noexcept override { call_under_context("cudaHostUnregister", memory); }
};

constexpr uint64_t kNobody = -1;
std::atomic<uint64_t> cuda_process = kNobody;

}  // namespace

PageLock& page_lock() {
  static auto* pages = new CudaPageLock;
  return *pages;
}

bool is_capturing(c10::Stream stream) {
  int status = 0;
  auto ask = [&](const char* name) { return runtime_call(name, stream.native_handle(), &status); };
  // On ROCm, torch calls its devices CUDA too.
  return stream.device_type() == c10::kCUDA && (ask("cudaStreamIsCapturing") || ask("hipStreamIsCapturing")) &&
         status != 0;
}

void RelaxedCapture::exchange() { runtime_call("cudaThreadExchangeStreamCaptureMode", &other_mode_); }

void* address_on(c10::Device device, void* pinned) {
  // As `cudaPointerAttributes`, with room for the fields that later versions add.
  struct {
    int type, device;
    void *on_device, *on_host, *reserved[32];
  } attributes{};
  c10::DeviceGuard guard(device);
  // ROCm has no such call, and one address for both sides.
  if (!dlsym(RTLD_DEFAULT, "cudaPointerGetAttributes")) return pinned;
  return runtime_call("cudaPointerGetAttributes", &attributes, pinned) ? attributes.on_device : nullptr;
}

bool has_virtual_memory(c10::Device device) {
  constexpr unsigned kApiVersion = 12000;
  constexpr int kVirtualMemoryManagementSupported = 102;
  int (*get_attribute)(int*, int, int) = nullptr;
  int status = 0, is_supported = 0;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return runtime_call("cudaGetDriverEntryPointByVersion", "cuDeviceGetAttribute", &get_attribute, kApiVersion, 0ULL,
                      &status) &&
         get_attribute && get_attribute(&is_supported, kVirtualMemoryManagementSupported, device.index()) == 0 &&
         is_supported;
}

c10::Device device_with_context() {
  // Only a child of a process that got this far has lost CUDA.
  if (cuda_process == kNobody) cuda_process = forks::process();
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::VirtualGuardImpl backend(c10::kCUDA);
  const auto& hooks = at::globalContext().getAcceleratorHooksInterface(c10::kCUDA);
  const auto current = backend.getDevice();
  if (hooks.hasPrimaryContext(current.index())) return current;
  for (c10::DeviceIndex index = 0; index < backend.deviceCount(); ++index)
    if (hooks.hasPrimaryContext(index)) return {c10::kCUDA, index};
  return current;
}

bool in_forked_child() { return cuda_process != kNobody && cuda_process != forks::process(); }

}  // namespace memkit::pinned
