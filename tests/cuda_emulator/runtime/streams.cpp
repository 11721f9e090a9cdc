// Streams, events and graphs.
//
// The device is always as far behind as it may be: work counts as finished only once the host has waited for it. A
// program that polls gets there too, after `kPatience` queries. While the simulated clock runs, that answers queries.
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <thread>
#include <utility>

#include "runtime.h"

using Time = std::chrono::steady_clock::time_point;

struct CUgraphExec_st : CUgraph_st {};

// A point in a stream.
struct CUevent_st {
  CUstream_st* stream = nullptr;
  uint64_t ticket = 0;
  VectorClock clock{};
  Moment moment{};
  std::shared_ptr<Time> time{};  // If it is timed.
};

static constexpr int kPatience = 1000;
static auto& streams = *new std::vector<CUstream_st*>;
static auto& default_streams = *new std::map<int, CUstream_st*>;
static std::atomic<CUgraph_st*> open_graph;
static thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

static CUstream_st* new_stream() { return streams.emplace_back(new CUstream_st{streams.size()}); }

static CUevent_st end_of(CUstream_st* stream) {
  stream->clock.join(host_clock);
  return {stream, stream->queued, stream->clock, moment_of(*stream)};
}

static cudaError_t learn(const CUevent_st& point) {
  host_clock.join(point.clock);
  finish_known_copies();
  return cudaSuccess;
}

static cudaError_t wait_for(Lock& lock, const CUevent_st point) {
  changed.wait(lock, [&] { return !point.stream || point.stream->finished >= point.ticket; });
  return learn(point);
}

static cudaError_t query(Lock& lock, const CUevent_st& point) {
  auto* stream = point.stream;
  if (!stream) return cudaSuccess;
  if (has_clock()) return is_reached(point.moment) ? wait_for(lock, point) : cudaErrorNotReady;
  if (stream->finished < point.ticket) return cudaErrorNotReady;
  if (strict() && !host_clock.covers(point.clock) && stream->caught_up < point.clock.at(stream->id)) {
    if (++stream->polls < kPatience) return cudaErrorNotReady;
    stream->polls = 0;
    stream->caught_up = stream->clock.at(stream->id);
  }
  return learn(point);
}

static void count_sync(Moment until) { ++host_syncs, ++thread_syncs, time_host_wait(until); }

static cudaError_t enqueue(cudaStream_t handle, std::function<void()> job) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  if (stream->graph) {
    stream->graph->work.push_back([job](CUstream_st* target) { enqueue(target, job); });
  } else {
    stream->begin_step();
    stream->push(std::move(job));
  }
  return cudaSuccess;
}

bool breaks_capture() {
  CUgraph_st* graph = open_graph;
  return graph && capture_mode != cudaStreamCaptureModeRelaxed && (graph->invalidated = true);
}

void CUstream_st::begin_step() {
  clock.join(host_clock);
  clock.steps.resize(std::max(clock.steps.size(), id + 1));
  ++clock.steps[id];
}

void CUstream_st::push(std::function<void()> job) {
  if (!std::exchange(started, true)) std::thread([this] { serve(); }).detach();
  work.push_back(std::move(job));
  ++queued;
  changed.notify_all();
}

void CUstream_st::serve() {
  Lock lock(mutex);
  for (;;) {
    changed.wait(lock, [&] { return !work.empty() && !held; });
    auto job = std::move(work.front());
    work.pop_front();
    lock.unlock();
    job();
    lock.lock();
    ++finished;
    changed.notify_all();
  }
}

CUstream_st* resolve(cudaStream_t stream) {
  if (reinterpret_cast<uintptr_t>(stream) > 2) return stream;
  Lock lock(mutex);
  auto& found = default_streams[current_device];
  return found ? found : found = new_stream();
}

extern "C" {

void emulator_hold(cudaStream_t stream, int held) {
  auto* target = resolve(stream);
  Lock lock(mutex);
  target->held = held;
  changed.notify_all();
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock(mutex);
  Moment last;
  for (auto* stream : streams) last.reached = std::max(last.reached, stream->time);
  count_sync(last);
  for (size_t index = 0; index < streams.size(); ++index) wait_for(lock, end_of(streams[index]));
  return cudaSuccess;
}

// Streams. All of them are non-blocking, as torch's are.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  open_context();
  return Lock(mutex), *out = new_stream(), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return cudaStreamCreateWithPriority(out, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  return query(lock, end_of(stream));
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  count_sync(moment_of(*stream));
  if (stream->graph) return stream->graph->invalidated = true, fail(cudaErrorStreamCaptureUnsupported);
  return wait_for(lock, end_of(stream));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  if (!event->stream || stream->graph) return cudaSuccess;
  stream->begin_step();
  stream->clock.join(event->clock);
  time_stream_wait(*stream, event->moment);
  stream->push([other = event->stream, ticket = event->ticket] {
    Lock lock(mutex);
    changed.wait(lock, [&] { return other->finished >= ticket; });
  });
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

// Graphs. One stream captures at a time, and only its copies end up in the graph.
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto* graph = resolve(stream)->graph;
  *status = !graph               ? cudaStreamCaptureStatusNone
            : graph->invalidated ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* out, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  auto* graph = resolve(stream)->graph;
  if (graph && id) *id = graph->id;
  if (graph && out) *out = graph;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static unsigned long long captures = 0;
  return open_graph = resolve(stream)->graph = new CUgraph_st{{}, false, ++captures}, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  open_graph = nullptr;
  *out = std::exchange(resolve(stream)->graph, nullptr);
  return (*out)->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->work.size(), cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return *out = new CUgraphExec_st{*graph}, cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (auto& job : graph->work) job(resolve(stream));
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }

// Events.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned flags) {
  open_context();
  *out = new CUevent_st;
  if (!(flags & cudaEventDisableTiming)) (*out)->time = std::make_shared<Time>();
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  if (forked()) return fail(cudaErrorInitializationError);
  auto* stream = resolve(handle);
  auto time = event->time;
  if (time) enqueue(stream, [time] { *time = std::chrono::steady_clock::now(); });
  Lock lock(mutex);
  *event = end_of(stream);
  event->time = time;
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (forked()) return fail(cudaErrorInitializationError);
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  Lock lock(mutex);
  return query(lock, *event);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock(mutex);
  count_sync(event->moment);
  return wait_for(lock, *event);
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (Lock lock(mutex); query(lock, *start) != cudaSuccess || query(lock, *end) != cudaSuccess)
    return cudaErrorNotReady;
  return *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), cudaSuccess;
}

}  // extern "C"
