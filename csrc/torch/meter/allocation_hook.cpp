// Hearing of an accelerator's allocation before it is made, when memory can still be freed for it.
//
// The allocator's trace comes too late, and under its lock. Nor can another allocator be put in front of it, as on the
// CPU: CUDA's kernels ask for torch's own by name. So `allocate` is replaced in that allocator's virtual table.
#include <c10/core/Allocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>

#include "torch/meter/device_watch.h"

namespace memkit::meter {
namespace {

using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);

Allocate torchs_allocate = nullptr;
c10::DeviceType accelerator_type{};

c10::DataPtr allocate_after_making_room(c10::Allocator* allocator, size_t nbytes) {
  if (nbytes == 0) return torchs_allocate(allocator, nbytes);
  const auto device = c10::impl::VirtualGuardImpl(accelerator_type).getDevice();
  if (const auto loan = Payer::tell_this_threads(device, nbytes))
    return c10::InefficientStdFunctionContext::makeDataPtr(loan.get(), [loan](void*) {}, device);
  return torchs_allocate(allocator, nbytes);
}

// In the Itanium ABI, a pointer to a virtual method starts with the method's offset in the table. All machines but ARM
// add one to it, which the division removes.
size_t slot_of_allocate() { return std::bit_cast<std::array<size_t, 2>>(&c10::Allocator::allocate)[0] / sizeof(void*); }

}  // namespace

void hear_before_device_allocations(c10::DeviceType type) {
  [[maybe_unused]] static const bool is_installed = [type] {
    auto* slot = *reinterpret_cast<Allocate**>(c10::GetAllocator(type)) + slot_of_allocate();
    const uintptr_t page_size = getpagesize();
    void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) / page_size * page_size);
    // The page stays writable, since a library that was linked without RELRO keeps its variables there too.
    TORCH_CHECK(mprotect(page, page_size, PROT_READ | PROT_WRITE) == 0, "cannot watch the allocator of ", type, ": ",
                c10::utils::str_error(errno));
    accelerator_type = type;
    torchs_allocate = *slot;
    __atomic_store_n(slot, &allocate_after_making_room, __ATOMIC_RELEASE);
    return true;
  }();
}

}  // namespace memkit::meter
