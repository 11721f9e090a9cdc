#include "torch/lazy/evaluate.h"

#include <ATen/ops/empty.h>

#include <deque>
#include <ranges>

#include "torch/lazy/buffers.h"
#include "torch/lazy/streaming.h"

namespace memkit::lazy {
namespace {

// Where every step can be sliced, a large value is computed in tiles, so that scratch memory stays this small.
constexpr size_t kTileBytes = 16 << 20;
// Without a cache, a loop that reads what it has just recorded would take quadratic time.
constexpr size_t kCacheBytes = 64 << 20;
constexpr size_t kCacheEntryBytes = 1024;

// What is left of `range` outside `hole`, as one range.
Range without(Range range, Range hole) {
  return Range{range.begin, std::min(range.end, hole.begin)}.hull({std::max(range.begin, hole.end), range.end});
}

const Step* step_to_run(const Value& value) { return value.step && !value.bytes ? &*value.step : nullptr; }

class Cache {
 public:
  void add(const ValuePtr& value, const Window& window) {
    value->bytes = allocate(value->nbytes, c10::kCPU);
    copy_bytes(window, {value->bytes}, {0, value->nbytes});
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

}  // namespace

Evaluation::Evaluation(c10::ArrayRef<Wanted> results) : first_(results.empty() ? Wanted{} : results[0]) {
  for (const auto& [value, range] : results) require(value, range);
  for (auto at = tasks_.rbegin(); at != tasks_.rend(); ++at) plan(at->second);
  for (auto& task : tasks_ | std::views::values | std::views::join) {
    for_each_input(task, [&](const ValuePtr& value, Range range) {
      Task* input = &task_of(*value, range);
      if (std::ranges::count(task.inputs, input)) return;
      task.inputs.push_back(input);
      ++input->consumers;
    });
  }
  for (auto& task : tasks_ | std::views::reverse | std::views::values | std::views::join) {
    task.room = task.room.hull(task.needed);
    if (!task.inherited.empty() && task.inputs[0]->consumers == 1 && !task.inputs[0]->value->keeper)
      task.inputs[0]->room = task.room;
  }
}

void Evaluation::require(const ValuePtr& value, Range range) { tasks_[value->id].push_back({value, range}); }

void Evaluation::for_each_input(const Task& task, c10::function_ref<void(const ValuePtr&, Range)> visit) {
  if (!task.inherited.empty()) visit(task.value->previous, task.inherited);
  for (const auto& slice : task.slices)
    for (size_t i = 0; i < slice.sources.size(); ++i)
      if (const auto& source = task.value->step->sources[i].value; source && slice.sources[i].numel() > 0)
        visit(source, slice.sources[i].footprint());
}

// All that read the value have been planned. Their ranges become tasks that do not overlap.
void Evaluation::plan(Tasks& tasks) {
  const Value& value = *tasks.front().value;
  const Step* step = step_to_run(value);
  const bool is_streamed = step && can_stream(value), is_sliceable = step && (step->sliceable || is_streamed);
  has_keepers_ |= bool(value.keeper), runs_in_place_ |= value.keeper && step;
  for (auto& task : tasks)
    if (step) task.needed = task.needed.hull(part_to_compute(*step, task.needed, is_sliceable));
  tasks.sort([](const Task& a, const Task& b) { return a.needed.begin < b.needed.begin; });
  // Many ranges that each went through a long history of small writes would take quadratic time.
  const bool wants_one = value.bytes || (step && step->target.footprint().size() < value.nbytes);
  for (auto task = tasks.begin(); std::next(task) != tasks.end();) {
    const auto next = std::next(task);
    if (wants_one || next->needed.begin <= task->needed.end) {
      task->needed = task->needed.hull(next->needed), tasks.erase(next);
    } else {
      ++task;
    }
  }
  if (!step) return;
  for (auto& task : tasks) {
    task.is_streamed = is_streamed;
    task.computed = part_to_compute(*step, task.needed, is_sliceable);
    task.needed = task.needed.hull(task.computed);
    const bool leaves_no_gaps = step->overwrites && step->target.is_contiguous() && !task.computed.empty();
    if (value.previous) task.inherited = leaves_no_gaps ? without(task.needed, task.computed) : task.needed;
    if (!task.computed.empty() && !is_streamed) task.slices = slices_of(*step, task.computed);
    has_whole_steps_ |= !task.computed.empty() && !is_sliceable && step->target.numel() > 1;
    for_each_input(task, [this](const ValuePtr& input, Range range) { require(input, range); });
  }
}

Evaluation::Task& Evaluation::task_of(const Value& value, Range range) {
  return *std::ranges::find_if(tasks_.at(value.id), [&](const Task& task) { return task.needed.contains(range); });
}

Range Evaluation::read_from(const Keeper& keeper) const {
  Range range;
  for (const auto& task : tasks_ | std::views::values | std::views::join)
    if (task.value->keeper.get() == &keeper && !task.value->step) range = range.hull(task.needed);
  return range;
}

bool Evaluation::writes_to(const Keeper& keeper) const {
  auto is_written_there = [&](const Source& source) {
    return source.is_written && source.value->keeper.get() == &keeper;
  };
  return std::ranges::any_of(tasks_ | std::views::values | std::views::join, [&](const Task& task) {
    const auto& step = task.value->step;
    return step && (task.value->keeper.get() == &keeper || std::ranges::any_of(step->sources, is_written_there));
  });
}

size_t Evaluation::largest_part() const {
  size_t largest = 0;
  for (const auto& task : tasks_ | std::views::values | std::views::join)
    largest = std::max(largest, task.needed.size());
  return largest;
}

bool Evaluation::is_worth_tiling() const {
  auto has_sources = [](const Task& task) {
    return task.inputs.size() > !task.inherited.empty() || task.consumers > 1;
  };
  return !has_whole_steps_ && std::ranges::any_of(tasks_ | std::views::values | std::views::join, has_sources);
}

// Steps that write in place run in the order of the program, so that each finds the bytes that it found then. Any other
// runs just before the first that reads it, so that a value made of many parts holds one of them at a time.
std::vector<Evaluation::Task*> Evaluation::order() {
  std::vector<Task*> order;
  if (runs_in_place_) {
    for (auto& task : tasks_ | std::views::values | std::views::join) order.push_back(&task);
    return order;
  }
  for (std::vector<Task*> path{&task_of(*first_.value, first_.range)}; !path.empty();) {
    Task& task = *path.back();
    if (task.inputs_ordered == task.inputs.size()) {
      task.is_ordered = true;
      order.push_back(&task);
      path.pop_back();
    } else if (Task* input = task.inputs[task.inputs_ordered++]; !input->is_ordered) {
      path.push_back(input);
    }
  }
  return order;
}

// Memory for the task, with what it inherits.
Window Evaluation::window_for(Task& task, const Options& options) {
  const Value& value = *task.value;
  const Task* previous = task.inherited.empty() ? nullptr : task.inputs[0];
  // Memory that has a second owner must not be written.
  if (previous && previous->consumers == 1 && previous->in_destination == task.in_destination &&
      previous->room.contains(task.room) && (task.in_destination || previous->window.bytes.use_count() == 1))
    return previous->window;
  Window window = options.destination;
  if (!task.in_destination) {
    const int64_t begin = task.room.begin / kAlignment * kAlignment, size = task.room.end - begin;
    // What keepers have may be a dry run's placeholders, and only the dispatcher gives those.
    window = {has_keepers_ ? at::empty({size}, at::TensorOptions(c10::kByte).device(value.device)).storage()
                           : allocate(size, value.device),
              -begin};
  }
  if (previous) copy_bytes(previous->window, window, task.inherited);
  return window;
}

void Evaluation::compute(Task& task, const Options& options) {
  const Value& value = *task.value;
  const Step* step = value.step ? &*value.step : nullptr;
  // A result that is all of the task needs no copy, if it has the alignment that its readers go by.
  const bool takes_result = task.slices.size() == 1 && !step->written && !value.keeper && !task.in_destination &&
                            task.computed == task.room && step->target.is_contiguous() &&
                            task.needed.begin % (has_whole_steps_ ? kAlignment : kWidestLoadBytes) == 0;
  if (!takes_result) task.window = value.keeper ? value.keeper->window(task.needed) : window_for(task, options);
  if (value.file || value.extent) {
    char* into = static_cast<char*>(task.window.bytes.mutable_data()) + (task.window.origin + task.needed.begin);
    value.file ? value.file->read(into, task.needed.size(), value.file_offset + task.needed.begin)
               : value.extent->read(into, task.needed.size(), value.misalignment + task.needed.begin);
  }
  if (task.is_streamed && !task.computed.empty()) stream(*step, task.computed, task.window);
  auto window_of = [&](const Value& source, Range range) -> const Window& { return task_of(source, range).window; };
  for (const auto& slice : task.slices) {
    auto call = [&] { return replay(*step, slice, value.device, task.window, window_of); };
    // What is computed from a keeper's memory counts against this thread's budget.
    const auto result = has_keepers_ ? call() : with_its_threads(*step, call);
    if (takes_result) {
      const auto dense = result.contiguous();
      task.window = {dense.storage(), dense.storage_offset() * int64_t(dense.itemsize()) - int64_t(task.needed.begin)};
    } else if (result.defined()) {
      task.window.over(slice.target).view(result.sizes()).copy_(result);
    }
  }
}

Window Evaluation::run(const Options& options) {
  if (tasks_.empty()) return {};
  BareKernels bare;
  Task& result = task_of(*first_.value, first_.range);
  ++result.consumers;
  const bool is_aligned = options.destination.origin % kWidestLoadBytes == 0;
  for (Task* task = &result; options.destination.bytes && is_aligned; task = task->inputs[0]) {
    if (task->consumers > 1 || task->value->bytes || task->value->keeper || !options.writable.contains(task->needed))
      break;
    task->in_destination = true;
    if (task->inherited.empty()) break;
  }
  // Taken up front, because this very run may push them out of the cache.
  for (auto& task : tasks_ | std::views::values | std::views::join) task.window = {task.value->bytes};
  for (Task* next : order()) {
    Task& task = *next;
    Value& value = *task.value;
    if (const auto on_host = task.window; on_host.bytes) {
      if (on_host.bytes.device() == value.device) continue;
      task.window = {allocate(value.nbytes, value.device)};
      copy_bytes(on_host, task.window, {0, value.nbytes});
      continue;
    }
    compute(task, options);
    for (Task* input : task.inputs)
      if (--input->consumers == 0) input->window = {};
    if (options.settles) value.step.reset(), value.previous.reset();
    const bool is_cacheable = options.may_cache && value.step && value.device.is_cpu() &&
                              value.nbytes <= kCacheBytes / 2 && task.needed.size() == value.nbytes &&
                              !(task.in_destination && options.result_dies);
    if (is_cacheable && ++value.evaluations > 1) cache.add(task.value, task.window);
  }
  if (!options.destination.bytes) return std::move(result.window);
  if (!result.in_destination) copy_bytes(result.window, options.destination, first_.range);
  return options.destination;
}

size_t evaluate(const ValuePtr& value, Range range, const Window& destination, Range writable, bool may_cache) {
  Evaluation::Options options{destination, writable, may_cache, /*result_dies=*/value.use_count() == 1};
  Evaluation whole({{value, range}});
  if (range.size() <= kTileBytes || !whole.is_worth_tiling()) return whole.run(options), whole.largest_part();
  for (size_t begin = range.begin / kTileBytes * kTileBytes; begin < range.end; begin += kTileBytes) {
    options.writable = Range{begin, begin + kTileBytes}.intersect(writable);
    Evaluation({{value, options.writable.intersect(range)}}).run(options);
  }
  return whole.largest_part();
}

void clear_cached_values() { cache.shrink_to(0); }

}  // namespace memkit::lazy
