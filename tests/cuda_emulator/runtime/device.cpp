// Devices, errors, and the counters that tests read.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime.h"

static thread_local cudaError_t last_error = cudaSuccess;
static std::atomic<long> contexts, seedings;

static int device_count() { return getenv("CUDA_EMULATOR_DEVICES") ? atoi(getenv("CUDA_EMULATOR_DEVICES")) : 1; }

cudaError_t fail(cudaError_t error) { return last_error = error; }

bool forked() {
  static const pid_t owner = getpid();
  return owner != getpid();
}

void open_context() { contexts |= 1 << current_device; }

bool strict() {
  static const bool checking = !getenv("CUDA_EMULATOR_UNCHECKED");
  return checking;
}

extern "C" {

long emulator_pinned_bytes() { return Lock(mutex), bytes_of(cudaMemoryTypeHost); }
long emulator_device_bytes() { return Lock(mutex), bytes_of(cudaMemoryTypeDevice); }
long emulator_host_syncs() { return host_syncs; }
long emulator_thread_syncs() { return thread_syncs; }
long emulator_pageable_copies() { return pageable_copies; }
long emulator_pinned_copies() { return pinned_copies; }
long emulator_uploaded_bytes() { return uploaded_bytes; }
long emulator_downloaded_bytes() { return downloaded_bytes; }
long emulator_registrations() { return registrations; }
long emulator_contexts() { return contexts; }
long emulator_seedings() { return seedings; }

// `CUDAGeneratorImpl::set_current_seed`, after which cuDNN's RNNs seed their dropout again. `set_state` calls it too.
void _ZN2at17CUDAGeneratorImpl16set_current_seedEm(void* generator, uint64_t seed) {
  static auto* torchs =
      reinterpret_cast<void (*)(void*, uint64_t)>(dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), __func__));
  ++seedings;
  torchs(generator, seed);
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = device_count(), cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  if (device >= device_count()) return fail(cudaErrorInvalidDevice);
  return current_device = device, open_context(), cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -3, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "CUDA emulator");
  device->major = 9;
  device->totalGlobalMem = limit_of(cudaMemoryTypeDevice);
  device->multiProcessorCount = 132;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxThreadsPerBlock = 1024;
  device->warpSize = 32;
  device->sharedMemPerBlockOptin = 227 << 10;
  return cudaSuccess;
}

// `c10::cuda::get_fabric_access`, which would ask the management library.
bool _ZN3c104cuda17get_fabric_accessEa(signed char) { return false; }

int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kVirtualMemoryManagementSupported = 102;
  *value = attribute == kVirtualMemoryManagementSupported && !getenv("CUDA_EMULATOR_NO_VIRTUAL_MEMORY");
  return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = contexts >> device & 1, 0;
}
int cuCtxGetCurrent(void** context) { return *context = &contexts, 0; }
int cuGetErrorString(int, const char** text) { return *text = "an error of the emulated driver", 0; }

// Torch asks for many calls up front, and makes few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (!*function) *function = reinterpret_cast<void*>(+[] { return int{cudaErrorNotSupported}; });
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
