#include "torch/lazy/buffers.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include "torch/meter/host_watch.h"

namespace memkit::lazy {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

// Page faults cost more than filling a fresh buffer does, and huge pages take 512 times fewer.
void prefer_huge_pages(void* base, Range range) {
  auto begin = (reinterpret_cast<uintptr_t>(base) + range.begin + kHugePage - 1) / kHugePage * kHugePage;
  auto end = (reinterpret_cast<uintptr_t>(base) + range.end) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

c10::Storage wrap(c10::DataPtr data, size_t nbytes, size_t misalignment) {
  const auto deleter = data.get_deleter();
  char* start = static_cast<char*>(data.get()) + misalignment;
  return {c10::Storage::use_byte_size_t{}, nbytes, c10::DataPtr(start, data.release_context(), deleter, data.device())};
}

}  // namespace

c10::Storage allocate(size_t nbytes, c10::Device device, c10::Allocator* allocator, size_t misalignment) {
  c10::DeviceGuard guard(device);
  auto data = (allocator ? allocator : c10::GetAllocator(device.type()))->allocate(nbytes + misalignment);
  // The arena counts its pages one by one.
  if (device.is_cpu() && !meter::ArenaUse::is_serving()) prefer_huge_pages(data.get(), {0, nbytes});
  return wrap(std::move(data), nbytes, misalignment);
}

c10::Storage reserve(size_t nbytes, Range expected, size_t misalignment) {
  if (expected.size() == nbytes || nbytes < kHugePage / 8) return allocate(nbytes, c10::kCPU, nullptr, misalignment);
  const size_t size = misalignment + nbytes;
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, base != MAP_FAILED, "cannot reserve ", nbytes,
                   " bytes of address space for a lazy tensor: ", c10::utils::str_error(errno));
  prefer_huge_pages(base, expected);
  auto unmap = [size](void* mapped) { munmap(mapped, size); };
  return wrap(c10::InefficientStdFunctionContext::makeDataPtr(base, unmap, c10::kCPU), nbytes, misalignment);
}

void copy_bytes(const Window& from, const Window& to, Range range) {
  if (range.empty()) return;
  auto bytes = Geometry::contiguous({0}, c10::kByte).elements(range.begin, range.end);
  to.over(bytes).copy_(from.over(bytes));
}

}  // namespace memkit::lazy
