#include "torch/meter/meter.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/locks.h"
#include "torch/meter/device_watch.h"

namespace memkit::meter {
namespace {

thread_local int leaving_out = 0;
auto& all_meters = *new std::vector<Meter*>;  // Under `locks::watchers`.
// For polled meters, by device index. Frees are not seen, so they then read a little low.
std::array<std::atomic<int64_t>, 128> left_out;

c10::CachingAllocator::Stat polled_bytes(c10::Device device) {
  auto bytes = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0];
  bytes.current -= left_out[device.index()];
  return bytes;
}

bool reports_blocks(c10::Device device) { return device.is_cpu() || (device.is_cuda() && attach_to_cuda()); }

}  // namespace

Meter::Meter(c10::Device device, Threads threads)
    : device_(device), polled_(!reports_blocks(device)), threads_(threads) {
  if (polled_) {
    const auto bytes = polled_bytes(device);
    start_ = bytes.current;
    record_ = bytes.peak;
  } else {
    device.is_cpu() ? start_watching(*this) : start_watching_requests(*this, device);
  }
  std::lock_guard lock(locks::watchers);
  all_meters.push_back(this);
}

Meter::~Meter() {
  if (std::lock_guard lock(locks::watchers); true) std::erase(all_meters, this);
  if (!polled_) device_.is_cpu() ? stop_watching(*this) : stop_watching_requests(*this);
}

int64_t Meter::current() const { return polled_ ? polled_bytes(device_).current - start_ : current_.load(); }

int64_t Meter::take_peak() {
  overlooked_ = 0;
  if (!polled_) return peak_.exchange(current_);
  const auto bytes = polled_bytes(device_);
  const bool is_record = bytes.peak > std::exchange(record_, bytes.peak);
  const int64_t now = bytes.current - start_;
  return std::max(peak_.exchange(now), is_record ? bytes.peak - left_out[device_.index()] - start_ : now);
}

void Meter::leave_out(c10::Device device, c10::function_ref<void()> allocate) {
  ++leaving_out;
  auto restore = c10::make_scope_exit([] { --leaving_out; });
  if (reports_blocks(device)) return allocate();
  const int64_t before = polled_bytes(device).current;
  allocate();
  left_out[device.index()] += polled_bytes(device).current - before;
}

// Under the locks that the allocators' own reports come under.
void Meter::tell_all(c10::Device device, c10::function_ref<void(Meter&)> tell) {
  std::lock_guard on_the_host(locks::host_blocks);
  std::lock_guard on_devices(locks::watchers);
  for (Meter* meter : all_meters)
    if (meter->device_ == device && !meter->polled_) tell(*meter);
}

int Meter::leaving_out_depth() { return leaving_out; }

bool Meter::rename(c10::Device device, const void* block, const void* cell) {
  bool is_counted = false;
  tell_all(device, [&](Meter& meter) {
    if (meter.threads_ != kOwnThread || !meter.blocks_.erase(block)) return;
    meter.blocks_.insert(cell);
    is_counted = true;
  });
  return is_counted;
}

void Meter::count(c10::Device device, const void* cell, size_t nbytes) {
  tell_all(device, [&](Meter& meter) {
    if (meter.threads_ == kOwnThread) meter.allocated(cell, nbytes);
  });
}

void Meter::forget(c10::Device device, const void* cell, size_t nbytes) {
  tell_all(device, [&](Meter& meter) { meter.freed(cell, nbytes); });
}

bool Meter::counts_this_thread() const {
  const auto thread = std::this_thread::get_id();
  if (threads_ == kAllThreads || thread == thread_ || !PyGILState_GetThisThreadState()) return true;
  // An accelerator has one thread for all backward passes, and starts on one before anything is unpacked.
  return torch::autograd::get_current_graph_task_id() >= 0 && (!device_.is_cpu() || thread == second_thread_);
}

void Meter::allocated(const void* block, size_t nbytes) {
  if (leaving_out || !counts_this_thread()) return;
  blocks_.insert(block);
  peak_ = std::max(peak_.load(), (current_ += nbytes) + overlooked_);
  highest_ = std::max(highest_.load(), current_.load());
}

void Meter::freed(const void* block, size_t nbytes) {
  if (blocks_.erase(block)) current_ -= nbytes;
}

}  // namespace memkit::meter
