#include "torch/lazy/streaming.h"

#include <ATen/Parallel.h>

#include <cmath>

#include "core/plain_threads.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/replay.h"
#include "torch/lazy/rules.h"

namespace memkit::lazy {
namespace {

// So few stay in the processor's cache, and torch casts them without other threads.
constexpr int64_t kElementsAtOnce = 1 << 15;
// A share must be worth starting a thread, and a few threads use up the memory's bandwidth.
constexpr int64_t kElementsForAThread = 1 << 20;
constexpr int kMostThreads = 8;

bool is_usual_float(c10::ScalarType dtype) {
  return dtype == c10::kDouble || dtype == c10::kFloat || dtype == c10::kHalf || dtype == c10::kBFloat16;
}

// What the value's step copies, if both sides are one run of the host's memory.
const Source* copied_run(const Value& value) {
  if (!value.step || !value.device.is_cpu() || kind_of(value.step->call.op) != Kind::kCopy) return nullptr;
  const Step& step = *value.step;
  if (step.sources.size() != 1 || !step.target.is_contiguous()) return nullptr;
  const Source& source = step.sources[0];
  return source.geometry.is_contiguous() && source.geometry.sizes == step.target.sizes ? &source : nullptr;
}

bool copies_a_file(const Value& value) {
  const Source* source = copied_run(value);
  if (!source || !source->value->file) return false;
  const auto from = source->geometry.dtype, to = value.step->target.dtype;
  return from == to || (is_usual_float(from) && is_usual_float(to));
}

void read_elements(const Source& source, int64_t first, int64_t count, void* into) {
  const size_t size = source.geometry.itemsize();
  source.value->file->read(into, count * size, source.value->file_offset + (source.geometry.offset + first) * size);
}

// False if it met a NaN, whose bits after a cast depend on where it lies in the whole.
bool cast_in_pieces(const Step& step, int64_t first, const at::Tensor& output) {
  const Source& source = step.sources[0];
  auto settings = step.call.settings;
  settings.threads.reset();
  std::atomic<bool> has_nan = false;
  const int threads = std::min(at::get_num_threads(), kMostThreads);
  share_among_threads(0, output.numel(), kElementsForAThread, threads, [&](int64_t begin, int64_t end) {
    BareKernels bare;
    ops::SettingsGuard as_they_were(settings);
    const auto buffer = allocate(kElementsAtOnce * source.geometry.itemsize(), c10::kCPU);
    for (int64_t done = begin; done < end && !has_nan; done += kElementsAtOnce) {
      const int64_t count = std::min(kElementsAtOnce, end - done);
      read_elements(source, first + done, count, buffer.mutable_data());
      const auto piece = Geometry::contiguous({count}, source.geometry.dtype).over(buffer);
      if (std::isnan(piece.sum().item<double>())) has_nan = true;
      output.narrow(0, done, count).copy_(piece);
    }
  });
  return !has_nan;
}

void cast_whole(const Step& step, int64_t first, const at::Tensor& output) {
  const Source& source = step.sources[0];
  const Range read = source.geometry.footprint(), written = step.target.footprint();
  const Window stored{reserve(read.end, read)}, cast{reserve(written.end, written)};
  read_elements(source, 0, source.geometry.numel(), static_cast<char*>(stored.bytes.mutable_data()) + read.begin);
  with_its_threads(step, [&] {
    return replay(step, slices_of(step, written)[0], c10::kCPU, cast,
                  [&](const Value&, Range) -> const Window& { return stored; });
  });
  output.copy_(cast.over(step.target.elements(first, first + output.numel())));
}

// Fills `output` with the elements of the step's target from `first` on.
void stream_elements(const Step& step, int64_t first, const at::Tensor& output) {
  const Source& source = step.sources[0];
  if (!source.value->file) {
    const Step& earlier = *source.value->step;
    stream_elements(earlier, first + source.geometry.offset - earlier.target.offset, output);
  } else if (source.geometry.dtype == step.target.dtype) {
    read_elements(source, first, output.numel(), output.mutable_data_ptr());
  } else if (!cast_in_pieces(step, first, output)) {
    cast_whole(step, first, output);
  }
}

}  // namespace

bool can_stream(const Value& value) {
  if (copies_a_file(value)) return true;
  const Source* source = copied_run(value);
  if (!source || !copies_a_file(*source->value)) return false;
  const Geometry& earlier = source->value->step->target;
  return earlier.dtype == source->geometry.dtype && earlier.dtype == value.step->target.dtype &&
         earlier.footprint().contains(source->geometry.footprint());
}

void stream(const Step& step, Range part, const Window& target) {
  const auto [first, last] = elements_in(step.target, part);
  stream_elements(step, first, target.over(step.target.elements(first, last)));
}

}  // namespace memkit::lazy
