// Evaluation goes over the graph twice, without recursion: from the result back, to find which bytes of which values
// are needed, then forward, to compute just those.
#include "torch/lazy/evaluate.h"

#include <deque>
#include <map>

#include "torch/lazy/buffers.h"
#include "torch/lazy/replay.h"
#include "torch/lazy/streaming.h"

namespace memkit::lazy {
namespace {

// Where every step can be sliced, a large value is computed in tiles, so that scratch memory stays this small.
constexpr size_t kTileBytes = 16 << 20;
// Without a cache, a loop that reads what it has just recorded would take quadratic time.
constexpr size_t kCacheBytes = 64 << 20;
constexpr size_t kCacheEntryBytes = 1024;

struct Task {
  ValuePtr value;
  Range needed;
  Range computed{};   // By the value's step.
  Range inherited{};  // From the previous value.
  std::vector<uint64_t> inputs{};
  size_t inputs_ordered = 0;
  bool ordered = false;
  int consumers = 0;
  bool in_destination = false;
  bool streamed = false;
  c10::Storage buffer{};
};

// By id, so every task comes after its inputs.
using Plan = std::map<uint64_t, Task>;

// What is left of `range` outside `hole`, as one range.
Range without(Range range, Range hole) {
  return Range{range.begin, std::min(range.end, hole.begin)}.hull({std::max(range.begin, hole.end), range.end});
}

void plan_inputs(Plan& plan, Task& task) {
  auto require = [&](const ValuePtr& value, Range range) {
    if (!value || range.empty()) return;
    auto& input = plan[value->id];
    input.value = value;
    input.needed = input.needed.hull(range);
    // The tasks of a plan are visited one after the other, so a repeat can only be among this task's own inputs.
    if (input.consumers > 0 && std::ranges::find(task.inputs, value->id) != task.inputs.end()) return;
    task.inputs.push_back(value->id);
    ++input.consumers;
  };
  const Step& step = *task.value->step;
  task.streamed = can_stream(*task.value);
  task.computed = part_to_compute(step, task.needed, step.sliceable || task.streamed);
  task.needed = task.needed.hull(task.computed);
  bool leaves_no_gaps = step.overwrites && step.target.is_contiguous() && !task.computed.empty();
  if (task.value->previous) task.inherited = leaves_no_gaps ? without(task.needed, task.computed) : task.needed;
  require(task.value->previous, task.inherited);
  if (task.computed.empty() || task.streamed) return;
  for (const auto& source : step.sources) require(source.value, part_to_read(step, source, task.computed).footprint());
}

// Only `writable` of the destination may be used: the rest holds other tiles.
Plan make_plan(const ValuePtr& root, Range range, Range writable) {
  Plan plan;
  plan[root->id] = {.value = root, .needed = range, .in_destination = true};
  for (auto at = plan.rbegin(); at != plan.rend(); ++at)
    if (Task& task = at->second; task.value->step && !task.value->bytes) plan_inputs(plan, task);
  for (Task* task = &plan[root->id]; !task->inherited.empty();) {
    task = &plan[task->value->previous->id];
    if (task->consumers > 1 || task->value->bytes || !writable.contains(task->needed)) break;
    task->in_destination = true;
  }
  return plan;
}

class Cache {
 public:
  void add(const ValuePtr& value, const c10::Storage& buffer) {
    value->bytes = allocate(value->nbytes, c10::kCPU);
    copy_bytes(buffer, value->bytes, {0, value->nbytes});
    entries_.emplace_back(value, value->nbytes + kCacheEntryBytes);
    size_ += entries_.back().second;
    shrink_to(kCacheBytes);
  }

  void shrink_to(size_t limit) {
    for (; size_ > limit; entries_.pop_front()) {
      if (auto value = entries_.front().first.lock()) value->bytes = {};
      size_ -= entries_.front().second;
    }
  }

 private:
  std::deque<std::pair<std::weak_ptr<Value>, size_t>> entries_;
  size_t size_ = 0;
};

Cache& cache = *new Cache;

c10::Storage buffer_for(Task& task, Plan& plan, const c10::Storage& destination) {
  const Value& value = *task.value;
  Task* previous = task.inherited.empty() ? nullptr : &plan[value.previous->id];
  // A buffer that is also someone's `bytes` has a second owner, and must not be written.
  if (previous && previous->consumers == 1 && previous->in_destination == task.in_destination &&
      (task.in_destination || previous->buffer.use_count() == 1))
    return previous->buffer;
  auto buffer = task.in_destination     ? destination
                : value.device.is_cpu() ? reserve(value.nbytes, task.needed)
                                        : allocate(value.nbytes, value.device);
  if (previous) copy_bytes(previous->buffer, buffer, task.inherited);
  return buffer;
}

// Each task just before the first that reads it, so that a value made of many parts holds one of them at a time.
std::vector<Task*> depth_first(Plan& plan) {
  std::vector<Task*> order, path{&plan.rbegin()->second};
  while (!path.empty()) {
    Task& task = *path.back();
    if (task.inputs_ordered == task.inputs.size()) {
      task.ordered = true;
      order.push_back(&task);
      path.pop_back();
    } else if (Task& input = plan[task.inputs[task.inputs_ordered++]]; !input.ordered) {
      path.push_back(&input);
    }
  }
  return order;
}

void run(Plan& plan, const c10::Storage& destination, bool may_cache, bool result_dies) {
  // Taken up front, because this very run may push them out of the cache.
  for (auto& [id, task] : plan) task.buffer = task.value->bytes;
  for (Task* next : depth_first(plan)) {
    Task& task = *next;
    Value& value = *task.value;
    if (task.buffer) {
      if (task.buffer.device() != value.device) {
        task.buffer = allocate(value.nbytes, value.device);
        copy_bytes(value.bytes, task.buffer, {0, value.nbytes});
      }
      if (task.in_destination) copy_bytes(task.buffer, destination, task.needed);
      continue;
    }
    task.buffer = buffer_for(task, plan, destination);
    if (value.file || value.extent) {
      char* into = static_cast<char*>(task.buffer.mutable_data()) + task.needed.begin;
      value.file ? value.file->read(into, task.needed.size(), value.file_offset + task.needed.begin)
                 : value.extent->read(into, task.needed.size(), value.misalignment + task.needed.begin);
    }
    if (!task.computed.empty() && task.streamed) stream(*value.step, task.computed, task.buffer);
    if (!task.computed.empty() && !task.streamed)
      replay(*value.step, task.computed, task.buffer, [&](const Value& source) { return plan[source.id].buffer; });
    for (uint64_t input : task.inputs)
      if (--plan[input].consumers == 0) plan[input].buffer = {};
    bool cacheable = may_cache && value.step && value.device.is_cpu() && value.nbytes <= kCacheBytes / 2 &&
                     task.needed.size() == value.nbytes && !(task.in_destination && result_dies);
    if (cacheable && ++value.evaluations > 1) cache.add(task.value, task.buffer);
  }
}

bool worth_tiling(const Plan& plan) {
  bool needs_scratch = false;
  for (const auto& [id, task] : plan) {
    if (!task.computed.empty() && !task.value->step->sliceable && !task.streamed) return false;
    needs_scratch |= !task.in_destination;
  }
  return needs_scratch;
}

}  // namespace

size_t evaluate(const ValuePtr& value, Range range, const c10::Storage& destination, bool may_cache) {
  BareKernels bare;
  const bool result_dies = value.use_count() == 1;
  Plan plan = make_plan(value, range, {0, value->nbytes});
  size_t work = 0;
  for (const auto& [id, task] : plan) work = std::max(work, task.needed.size());
  if (range.size() <= kTileBytes || !worth_tiling(plan)) {
    run(plan, destination, may_cache, result_dies);
    return work;
  }
  for (size_t begin = range.begin / kTileBytes * kTileBytes; begin < range.end; begin += kTileBytes) {
    Range tile{begin, begin + kTileBytes};
    plan = make_plan(value, tile.intersect(range), tile);
    run(plan, destination, may_cache, result_dies);
  }
  return work;
}

void clear_cached_values() { cache.shrink_to(0); }

}  // namespace memkit::lazy
