// Copies. A pageable source is staged at once, a pageable target blocks, and a copy that runs past the end of its
// page-locked range is refused.
//
// The CPU's own reads and writes cannot be seen, so its races with copies are made to show. A download reaches
// page-locked memory only when the host has waited for it, and an upload's source must then still be what it was.
#include <cstring>
#include <list>
#include <memory>
#include <optional>
#include <string_view>

#include "runtime.h"

namespace {

// With page-locked memory on one side, and not yet waited for.
struct HostCopy {
  size_t stream;
  uint64_t step;
  char* host;
  size_t size;
  std::unique_ptr<char[]> downloaded{};
  std::optional<size_t> digest{};  // Of an upload's source.
};

auto& unfinished = *new std::list<std::shared_ptr<HostCopy>>;

size_t digest_of(const char* bytes, size_t size) { return std::hash<std::string_view>()({bytes, size}); }

std::shared_ptr<HostCopy> begin_host_copy(const CUstream_st& stream, char* host, size_t size) {
  return unfinished.emplace_back(new HostCopy{stream.id, stream.clock.at(stream.id), host, size});
}

std::function<void()> download(const CUstream_st& stream, char* target, const char* source, size_t size) {
  auto copy = begin_host_copy(stream, target, size);
  copy->downloaded.reset(new char[size]);
  return [=] { memcpy(copy->downloaded.get(), source, size); };
}

// It sees the downloads before it, though the host does not yet.
std::function<void()> upload(const CUstream_st& stream, char* target, char* source, size_t size) {
  std::vector<std::shared_ptr<HostCopy>> earlier;
  for (const auto& copy : unfinished)
    if (copy->downloaded && copy->host < source + size && source < copy->host + copy->size) earlier.push_back(copy);
  if (earlier.empty()) begin_host_copy(stream, source, size)->digest = digest_of(source, size);
  return [=] {
    memcpy(target, source, size);
    for (const auto& copy : earlier) {
      const char *begin = std::max(source, copy->host), *end = std::min(source + size, copy->host + copy->size);
      memcpy(target + (begin - source), copy->downloaded.get() + (begin - copy->host), end - begin);
    }
  };
}

}  // namespace

void finish_known_copies() {
  unfinished.remove_if([](const auto& copy) {
    if (host_clock.at(copy->stream) < copy->step) return false;
    if (copy->downloaded) memcpy(copy->host, copy->downloaded.get(), copy->size);
    if (copy->digest && *copy->digest != digest_of(copy->host, copy->size))
      report_race("the host writes memory that an upload on stream " + std::to_string(copy->stream) +
                  " may still be reading");
    return true;
  });
}

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
  if (forked()) return fail(cudaErrorInitializationError);
  auto* stream = resolve(handle);
  Lock lock(mutex);
  const auto source = type_of(from), target = type_of(to);
  if (source != type_of(from, size) || target != type_of(to, size)) return fail(cudaErrorInvalidValue);
  if (stream->graph) {
    stream->graph->work.push_back([=](CUstream_st* other) { cudaMemcpyAsync(to, from, size, kind, other); });
    return cudaSuccess;
  }
  const bool up = source != cudaMemoryTypeDevice, down = target != cudaMemoryTypeDevice;
  const bool pageable = source == cudaMemoryTypeUnregistered || target == cudaMemoryTypeUnregistered;
  if (up || down) ++(pageable ? pageable_copies : pinned_copies);
  if (up != down) (up ? uploaded_bytes : downloaded_bytes) += size;
  time_copy(*stream, up == down ? kKernels : up ? kUploads : kDownloads, to, from, size);

  stream->begin_step();
  const char* what = up == down ? "a copy" : up ? "an upload" : "a download";
  if (source != cudaMemoryTypeUnregistered) note_access(*stream, from, size, false, what);
  if (target != cudaMemoryTypeUnregistered) note_access(*stream, to, size, true, what);
  char *out = readable(to), *in = readable(from);
  if (source == cudaMemoryTypeUnregistered) {
    stream->push([out, staged = std::vector<char>(in, in + size)] { memcpy(out, staged.data(), staged.size()); });
  } else if (strict() && !pageable && up != down) {
    stream->push(up ? upload(*stream, out, in, size) : download(*stream, out, in, size));
  } else {
    stream->push([=] { memmove(out, in, size); });
  }
  lock.unlock();
  return target == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const auto error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t handle) {
  auto* stream = resolve(handle);
  Lock lock(mutex);
  if (stream->graph) {
    stream->graph->work.push_back([=](CUstream_st* other) { cudaMemsetAsync(to, byte, size, other); });
    return cudaSuccess;
  }
  stream->begin_step();
  note_access(*stream, to, size, true, "a memset");
  stream->push([=] { memset(readable(to), byte, size); });
  return cudaSuccess;
}

}  // extern "C"
