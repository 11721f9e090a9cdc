// Device memory and page-locked memory.
//
// The addresses that torch gets for device memory cannot be read or written, as on a GPU. The bytes lie in a second
// mapping, a fixed distance away.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime.h"

namespace {

constexpr size_t kDeviceSpace = size_t{1} << 43;
constexpr size_t kGranule = 2 << 20;
constexpr int kDriverOutOfMemory = 2;

struct Range {
  size_t size;
  cudaMemoryType type;
  bool registered;
  char* on_device = nullptr;  // Where the device reaches registered memory, if not at the host's address.
};

auto& ranges = *new std::map<const char*, Range>;
auto& reserved = *new std::map<char*, size_t>;  // Device addresses.
size_t device_bytes = 0;
char* device_space = nullptr;
struct sigaction outer_handler;

bool is_device(const void* address) {
  return device_space && address >= device_space && address < device_space + kDeviceSpace;
}

void explain_fault(int, siginfo_t* fault, void*) {
  constexpr char kText[] = "The CUDA emulator: the CPU touched device memory.\n";
  if (is_device(fault->si_addr)) [[maybe_unused]]
    auto written = write(STDERR_FILENO, kText, sizeof kText - 1);
  sigaction(SIGSEGV, &outer_handler, nullptr);  // The access is made again, and ends the process.
}

char* map_pages(void* place, size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
  return static_cast<char*>(mmap(place, size, protection, flags, -1, 0));
}

// The lowest that is free, so that addresses come round again as a driver's do.
char* reserve_addresses(size_t size) {
  if (!device_space) {
    device_space = map_pages(nullptr, 2 * kDeviceSpace + kGranule, PROT_NONE);
    device_space += -reinterpret_cast<uintptr_t>(device_space) % kGranule;
    struct sigaction handler = {};
    handler.sa_sigaction = explain_fault;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &handler, &outer_handler);
  }
  size = (size + kGranule - 1) / kGranule * kGranule;
  char* place = device_space;
  for (auto [base, length] : reserved)
    if (size_t(base - place) < size)
      place = base + length;
    else
      break;
  reserved[place] = size;
  return place;
}

void commit(char* address, size_t size) {
  map_pages(readable(address), size, PROT_READ | PROT_WRITE);
  ranges[address] = {size, cudaMemoryTypeDevice, false};
}

void decommit(char* address, size_t size) {
  map_pages(readable(address), size, PROT_NONE);
  forget_accesses(address, size);
  ranges.erase(ranges.lower_bound(address), ranges.lower_bound(address + size));
}

bool has_room(cudaMemoryType type, size_t size) {
  return size <= limit_of(type) && bytes_of(type) + size <= limit_of(type);
}

cudaError_t allocate(void** out, size_t size, cudaMemoryType type) {
  *out = nullptr;
  if (forked()) return fail(cudaErrorInitializationError);
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  open_context();
  if (size == 0) return cudaSuccess;
  Lock lock(mutex);
  if (!has_room(type, size)) return fail(cudaErrorMemoryAllocation);
  if (type == cudaMemoryTypeDevice) {
    commit(static_cast<char*>(*out = reserve_addresses(size)), size);
    device_bytes += size;
    return cudaSuccess;
  }
  if ((*out = map_pages(nullptr, size, PROT_READ | PROT_WRITE)) == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  ranges[static_cast<char*>(*out)] = {size, type, false};
  return cudaSuccess;
}

// Like the real runtime, giving memory back waits for the whole device.
cudaError_t release(void* pointer, bool registered) {
  if (!pointer) return cudaSuccess;
  if (forked()) return fail(cudaErrorInitializationError);
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  cudaDeviceSynchronize();
  Lock lock(mutex);
  auto* address = static_cast<char*>(pointer);
  auto found = ranges.find(address);
  if (found == ranges.end() || found->second.registered != registered)
    return fail(registered ? cudaErrorHostMemoryNotRegistered : cudaErrorInvalidValue);
  const size_t size = found->second.size;
  if (char* twin = found->second.on_device) {
    decommit(twin, size);
    reserved.erase(twin);
  }
  ranges.erase(found);
  forget_accesses(address, size);
  if (is_device(address)) {
    decommit(address, size);
    reserved.erase(address);
    device_bytes -= size;
  } else if (!registered) {
    munmap(address, size);
  }
  return cudaSuccess;
}

// The pool behind `cudaMallocAsync`. It reuses a block only on the stream that freed it.
auto& pool_blocks = *new std::map<void*, size_t>;
auto& pool_cache = *new std::multimap<std::pair<CUstream_st*, size_t>, void*>;
uint64_t pool_used = 0, pool_peak = 0;

}  // namespace

char* readable(const void* address) {
  return static_cast<char*>(const_cast<void*>(address)) + (is_device(address) ? kDeviceSpace : 0);
}

cudaMemoryType type_of(const void* address, size_t size) {
  auto* first = static_cast<const char*>(address);
  auto after = ranges.upper_bound(first);
  if (after == ranges.begin()) return cudaMemoryTypeUnregistered;
  const auto& [base, range] = *std::prev(after);
  const char* end = base + range.size;
  // Pieces of device memory that are mapped side by side make one range.
  for (; is_device(base) && end < first + size && after != ranges.end() && after->first == end; ++after)
    end += after->second.size;
  return first + size <= end ? range.type : cudaMemoryTypeUnregistered;
}

size_t bytes_of(cudaMemoryType type) {
  if (type == cudaMemoryTypeDevice) return device_bytes;
  size_t total = 0;
  for (auto& [base, range] : ranges) total += range.type == type ? range.size : 0;
  return total;
}

size_t limit_of(cudaMemoryType type) {
  auto* text = getenv(type == cudaMemoryTypeDevice ? "CUDA_EMULATOR_DEVICE_MB" : "CUDA_EMULATOR_PINNED_MB");
  return (text ? strtoull(text, nullptr, 10) : 16384) << 20;
}

extern "C" {

char* emulator_readable(const void* address) { return readable(address); }

cudaError_t cudaMalloc(void** out, size_t size) { return allocate(out, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) { return allocate(out, size, cudaMemoryTypeHost); }
cudaError_t cudaMallocHost(void** out, size_t size) { return allocate(out, size, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* pointer) { return release(pointer, false); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer, false); }
cudaError_t cudaHostUnregister(void* pointer) { return release(pointer, true); }
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  if (forked()) return fail(cudaErrorInitializationError);
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  open_context();
  if (!pointer || !size || getenv("CUDA_EMULATOR_NO_REGISTER")) return fail(cudaErrorInvalidValue);
  auto skew = reinterpret_cast<uintptr_t>(pointer) % getpagesize();
  if (msync(static_cast<char*>(pointer) - skew, size + skew, MS_ASYNC)) return fail(cudaErrorInvalidValue);
  ++registrations;
  Lock lock(mutex);
  if (!has_room(cudaMemoryTypeHost, size)) return fail(cudaErrorMemoryAllocation);
  auto* first = static_cast<char*>(pointer);
  auto after = ranges.lower_bound(first + size);
  if (after != ranges.begin() && std::prev(after)->first + std::prev(after)->second.size > first)
    return fail(cudaErrorHostMemoryAlreadyRegistered);
  ranges[first] = {size, cudaMemoryTypeHost, true};
  if (getenv("CUDA_EMULATOR_OWN_HOST_ADDRESSES") && skew == 0) {
    // A second mapping of the same pages, which the kernel gives only for shared ones.
    char* address = ranges[first].on_device = reserve_addresses(size);
    mremap(first, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, readable(address));
    ranges[address] = {size, cudaMemoryTypeDevice, false};
  }
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock(mutex);
  *total = limit_of(cudaMemoryTypeDevice);
  *free = *total - bytes_of(cudaMemoryTypeDevice);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  Lock lock(mutex);
  *out = {};
  out->type = type_of(pointer);
  out->devicePointer = out->hostPointer = const_cast<void*>(pointer);
  if (out->type == cudaMemoryTypeHost) {
    const auto& [base, range] = *std::prev(ranges.upper_bound(static_cast<const char*>(pointer)));
    if (range.on_device) out->devicePointer = range.on_device + (static_cast<const char*>(pointer) - base);
  }
  return cudaSuccess;
}

// The driver's calls behind expandable segments. A handle is its size.
int cuMemGetAllocationGranularity(size_t* size, const void*, int) { return *size = kGranule, 0; }
int cuMemAddressReserve(char** out, size_t size, size_t, char*, unsigned long long) {
  if (getenv("CUDA_EMULATOR_NO_VIRTUAL_MEMORY")) return cudaErrorNotSupported;
  return Lock(mutex), *out = reserve_addresses(size), 0;
}
int cuMemAddressFree(char* address, size_t) { return Lock(mutex), reserved.erase(address), 0; }
int cuMemCreate(size_t* handle, size_t size, const void*, unsigned long long) {
  open_context();
  Lock lock(mutex);
  return has_room(cudaMemoryTypeDevice, size) ? (device_bytes += *handle = size, 0) : kDriverOutOfMemory;
}
int cuMemRelease(size_t handle) { return Lock(mutex), device_bytes -= handle, 0; }
int cuMemMap(char* address, size_t size, size_t, size_t, unsigned long long) {
  return Lock(mutex), commit(address, size), 0;
}
int cuMemUnmap(char* address, size_t size) { return Lock(mutex), decommit(address, size), 0; }
int cuMemSetAccess(char*, size_t, const void*, size_t) { return 0; }

// Torch's other allocator.
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { return *pool = nullptr, cudaSuccess; }
cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) { return cudaSuccess; }
cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  return *static_cast<uint64_t*>(value) = 0, cudaSuccess;
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr name, void*) {
  if (Lock lock(mutex); name == cudaMemPoolAttrUsedMemHigh) pool_peak = pool_used;
  return cudaSuccess;
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr name, void* value) {
  Lock lock(mutex);
  *static_cast<uint64_t*>(value) = name == cudaMemPoolAttrUsedMemCurrent ? pool_used
                                   : name == cudaMemPoolAttrUsedMemHigh  ? pool_peak
                                                                         : device_bytes;
  return cudaSuccess;
}
cudaError_t cudaMallocAsync(void** out, size_t size, cudaStream_t handle) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  if (auto cached = pool_cache.extract({stream, size})) {
    *out = cached.mapped();
  } else {
    lock.unlock();
    if (auto error = cudaMalloc(out, size)) return error;
    lock.lock();
  }
  pool_peak = std::max(pool_peak, pool_used += pool_blocks[*out] = size);
  return cudaSuccess;
}
cudaError_t cudaFreeAsync(void* address, cudaStream_t handle) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  pool_used -= pool_blocks.at(address);
  pool_cache.emplace(std::pair(stream, pool_blocks.at(address)), address);
  return cudaSuccess;
}

}  // extern "C"
