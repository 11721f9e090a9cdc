#include "torch/meter/device_watch.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "torch/locks.h"

namespace memkit::meter {
namespace {

using c10::CachingDeviceAllocator::AllocatorTraceTracker;
using c10::CachingDeviceAllocator::TraceEntry;

constexpr int64_t kGranule = 512;

struct Account {
  c10::CachingAllocator::Stat bytes;  // At the latest event.
  uint64_t events = 0;
  const void* unsettled = nullptr;
  int64_t reported = 0;  // For the unsettled block.
};

struct DeviceWatches {
  std::atomic<bool> attached = false, any = false, any_of_requests = false, modelled = false;
  std::vector<DeviceWatcher*> all;
  std::map<BlockWatcher*, c10::DeviceIndex> of_requests;
  std::map<c10::DeviceIndex, Account> accounts;
}& device_watches = *new DeviceWatches;

// Takes the allocator's lock, which is recursive, and so must come before `locks::watchers`.
c10::CachingAllocator::Stat block_bytes(c10::DeviceIndex index) {
  return c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(index).allocated_bytes[0];
}

void settle(c10::Device device, Account& account, const c10::CachingAllocator::Stat& bytes) {
  const auto more = bytes.allocated - account.bytes.allocated - account.reported;
  if (const auto* block = std::exchange(account.unsettled, nullptr); block && more > 0)
    for (auto* watcher : device_watches.all) watcher->grew(device, block, more);
  account.bytes = bytes;
}

void report_request(const TraceEntry& entry) {
  if (entry.action_ != TraceEntry::ALLOC && entry.action_ != TraceEntry::FREE_COMPLETED) return;
  const auto* block = reinterpret_cast<const void*>(entry.addr_);
  std::lock_guard lock(locks::watchers);
  for (auto [watcher, index] : device_watches.of_requests) {
    if (index != entry.device_) continue;
    entry.action_ == TraceEntry::ALLOC ? watcher->allocated(block, entry.size_) : watcher->freed(block, entry.size_);
  }
}

// For running out of memory, the trace has the driver's free bytes in place of an address.
void report_refusal(c10::Device device, const TraceEntry& entry) {
  const auto stats = c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(entry.device_);
  const Refusal refusal{int64_t(entry.size_), stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
                        int64_t(entry.addr_)};
  std::lock_guard lock(locks::watchers);
  settle(device, device_watches.accounts[entry.device_], stats.allocated_bytes[0]);
  for (auto* watcher : device_watches.all) watcher->refused(device, refusal);
}

void report_segment(c10::Device device, const TraceEntry& entry) {
  const bool taken = entry.action_ == TraceEntry::SEGMENT_ALLOC || entry.action_ == TraceEntry::SEGMENT_MAP;
  if (!taken && entry.action_ != TraceEntry::SEGMENT_FREE && entry.action_ != TraceEntry::SEGMENT_UNMAP) return;
  std::lock_guard lock(locks::watchers);
  for (auto* watcher : device_watches.all) watcher->reserved(device, (taken ? 1 : -1) * int64_t(entry.size_));
}

// The statistics include a free by the time it is traced, but not yet an allocation.
void on_trace(const TraceEntry& entry) {
  if (device_watches.any_of_requests) report_request(entry);
  if (!device_watches.any) return;
  const c10::Device device(c10::kCUDA, entry.device_);
  if (entry.action_ == TraceEntry::OOM) return report_refusal(device, entry);
  if (entry.action_ != TraceEntry::ALLOC && entry.action_ != TraceEntry::FREE_REQUESTED)
    return report_segment(device, entry);
  const auto* block = reinterpret_cast<const void*>(entry.addr_);
  const int64_t at_least = (entry.size_ + kGranule - 1) / kGranule * kGranule;
  const auto bytes = block_bytes(entry.device_);
  std::lock_guard lock(locks::watchers);
  auto& account = device_watches.accounts[entry.device_];
  const auto freed = std::max(bytes.freed - account.bytes.freed, at_least);
  settle(device, account, bytes);
  ++account.events;
  if (entry.action_ == TraceEntry::ALLOC) {
    account.unsettled = block;
    account.reported = at_least;
    for (auto* watcher : device_watches.all) watcher->allocated(device, block, at_least);
  } else {
    for (auto* watcher : device_watches.all) watcher->freed(device, block, freed);
  }
}

// `CUDAAllocator` is declared only in a header that needs the CUDA toolkit. Torch exports one subclass whole, and the
// place of the method in that class's virtual table is its place in every other's, whatever the version of torch.
std::optional<size_t> slot_of_attach() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return std::nullopt;
  auto** table =
      static_cast<void**>(dlsym(library, "_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE"));
  Dl_info info;
  void* symbol = nullptr;
  if (!table || !dladdr1(table, &info, &symbol, RTLD_DL_SYMENT) || !symbol) return std::nullopt;
  constexpr size_t kHeader = 2;  // The offset to the top, and the type.
  for (size_t index = kHeader; index < static_cast<ElfW(Sym)*>(symbol)->st_size / sizeof(void*); ++index) {
    if (!dladdr(table[index], &info) || !info.dli_sname) continue;
    const std::string_view name = info.dli_sname;
    if (name.find("27attachAllocatorTraceTrackerESt8functionIFvRK") != name.npos && name.ends_with("10TraceEntryEEE"))
      return index - kHeader;
  }
  return std::nullopt;
}

// Whether the allocator's own virtual table starts with `CUDAAllocator`'s.
bool starts_with_cuda_allocator(const std::type_info& type) {
  if (std::string_view(type.name()) == "N3c104cuda20CUDACachingAllocator13CUDAAllocatorE") return true;
  const auto* with_one_base = dynamic_cast<const abi::__si_class_type_info*>(&type);
  return with_one_base && starts_with_cuda_allocator(*with_one_base->__base_type);
}

bool attach() try {
  const auto slot = slot_of_attach();
  auto* allocator = c10::getDeviceAllocator(c10::kCUDA);
  if (!slot || !starts_with_cuda_allocator(typeid(*allocator))) return false;
  using Attach = void (*)(c10::DeviceAllocator*, AllocatorTraceTracker);
  (*reinterpret_cast<Attach**>(allocator))[*slot](allocator, & on_trace);
  device_watches.attached = true;
  settle_devices();
  return true;
} catch (const c10::Error&) {
  return false;
}

}  // namespace

bool attach_to_cuda() {
  if (device_watches.modelled || device_watches.attached) return true;
  // What is left of a dry run may ask before CUDA has started, or where it never will.
  if (!at::detail::getCUDAHooks().isBuilt() || !c10::getDeviceAllocator(c10::kCUDA)->initialized()) return false;
  static const bool attached = attach();
  return attached;
}

void start_watching_requests(BlockWatcher& watcher, c10::Device device) {
  std::lock_guard lock(locks::watchers);
  device_watches.of_requests[&watcher] = device.index();
  device_watches.any_of_requests = true;
}

void stop_watching_requests(BlockWatcher& watcher) {
  std::lock_guard lock(locks::watchers);
  device_watches.of_requests.erase(&watcher);
  device_watches.any_of_requests = !device_watches.of_requests.empty();
}

void start_watching_devices(DeviceWatcher& watcher) {
  device_watches.any = true;
  settle_devices();
  std::lock_guard lock(locks::watchers);
  device_watches.all.push_back(&watcher);
}

void stop_watching_devices(DeviceWatcher& watcher) {
  settle_devices();
  std::lock_guard lock(locks::watchers);
  std::erase(device_watches.all, &watcher);
  device_watches.any = !device_watches.all.empty();
}

void settle_devices() {
  if (!device_watches.attached) return;
  static const auto count = c10::impl::VirtualGuardImpl(c10::kCUDA).deviceCount();
  for (c10::DeviceIndex index = 0; index < count; ++index) {
    std::unique_lock lock(locks::watchers);
    auto& account = device_watches.accounts[index];
    const auto events = account.events;
    lock.unlock();
    const auto bytes = block_bytes(index);
    lock.lock();
    // An event in between has settled the account itself.
    if (account.events == events) settle({c10::kCUDA, index}, account, bytes);
  }
}

namespace modelled {

void begin() { device_watches.modelled = true; }
void end() { device_watches.modelled = false; }

void allocated(c10::Device device, const void* block, int64_t requested, int64_t nbytes) {
  for (auto [watcher, index] : device_watches.of_requests)
    if (index == device.index()) watcher->allocated(block, requested);
  for (auto* watcher : device_watches.all) watcher->allocated(device, block, nbytes);
}

void freed(c10::Device device, const void* block, int64_t requested, int64_t nbytes) {
  for (auto [watcher, index] : device_watches.of_requests)
    if (index == device.index()) watcher->freed(block, requested);
  for (auto* watcher : device_watches.all) watcher->freed(device, block, nbytes);
}

void reserved(c10::Device device, int64_t change) {
  for (auto* watcher : device_watches.all) watcher->reserved(device, change);
}

void refused(c10::Device device, const Refusal& refusal) {
  for (auto* watcher : device_watches.all) watcher->refused(device, refusal);
}

}  // namespace modelled
}  // namespace memkit::meter
