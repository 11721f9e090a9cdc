#include "torch/lazy/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <future>

#include "core/mt19937.h"
#include "torch/lazy/buffers.h"

namespace memkit::lazy {
namespace {

// Torch turns uniform numbers into normal ones in groups, and draws the last group again if it is not full.
constexpr int64_t kGroup = 16;
// Drawing this many takes about as long as starting a thread and jumping there.
constexpr int64_t kElementsPerThread = 1 << 18;

at::CPUGeneratorImpl& cpu(const at::Generator& generator) { return *generator.get<at::CPUGeneratorImpl>(); }

void jump(const at::Generator& generator, uint64_t words) {
  if (words == 0) return;
  auto engine = cpu(generator).engine();
  auto data = engine.data();
  mt19937::State state{data.state_, static_cast<uint32_t>(data.left_ - 1)};
  mt19937::discard(state, words);
  data.state_ = state.words;
  data.left_ = state.unread + 1;
  data.next_ = mt19937::kWords - state.unread;
  engine.set_data(data);
  cpu(generator).set_engine(engine);
}

bool same_state(const at::Generator& a, const at::Generator& b) {
  auto x = cpu(a).engine().data(), y = cpu(b).engine().data();
  return x.state_ == y.state_ && x.left_ == y.left_ && x.next_ == y.next_ &&
         cpu(a).next_float_normal_sample() == cpu(b).next_float_normal_sample() &&
         cpu(a).next_double_normal_sample() == cpu(b).next_double_normal_sample();
}

void fill(const Step& step, at::Tensor target, const at::Generator& generator) {
  auto stack = step.arguments;
  stack[*step.written] = std::move(target);
  stack[step.draw->argument] = generator;
  step.op.callBoxed(stack);
}

at::Tensor fill_new(const Step& step, int64_t count, const at::Generator& generator) {
  auto geometry = Geometry::contiguous({count}, step.target.dtype);
  auto tensor = geometry.over(allocate(geometry.footprint().end, c10::kCPU));
  fill(step, tensor, generator);
  return tensor;
}

// Draws the part with one generator. A group that the part only touches goes through a scratch tensor.
void draw_in_order(const Step& step, const c10::Storage& storage, int64_t first, int64_t last) {
  const int64_t count = step.target.numel(), last_group = count / kGroup * kGroup - kGroup;
  auto group_start = [&](int64_t i) { return i == count ? i : std::min(i / kGroup * kGroup, last_group); };
  auto generator = step.draw->generator.clone();
  int64_t at = group_start(first);
  jump(generator, at * step.draw->words_per_element);
  while (at < last) {
    int64_t end = group_start(last);
    if (at >= first && end > at) {
      fill(step, step.target.elements(at, end).over(storage), generator);
    } else {
      end = at == last_group ? count : at + kGroup;
      int64_t from = std::max(at, first), to = std::min(end, last);
      step.target.elements(from, to).over(storage).copy_(
          fill_new(step, end - at, generator).slice(0, from - at, to - at));
    }
    at = end;
  }
}

struct DrawCount {
  int words_per_element, extra_words;
};

// Draw counts vary with the dtype, the size and the torch version, so they are measured and then put to the test:
// on a size that torch would split between threads, a jump and a drawing in parts must both equal the real thing.
std::optional<DrawCount> measure(const Step& step, int64_t remainder) {
  auto start = at::detail::createCPUGenerator(1);
  cpu(start).set_next_float_normal_sample(0.25f);
  cpu(start).set_next_double_normal_sample(0.5);
  auto words_for = [&](int64_t count) -> int {
    auto generator = start.clone();
    fill_new(step, count, generator);
    return cpu(generator).engine().data().next_;
  };
  int per_element = words_for(2 * kGroup) / (2 * kGroup);
  DrawCount guess{per_element, words_for(2 * kGroup + remainder) - per_element * int(2 * kGroup + remainder)};
  if (guess.words_per_element == 0 || guess.extra_words < 0) return std::nullopt;

  const int64_t count = (1 << 16) + remainder;
  auto drawn = start.clone(), jumped = start.clone();
  auto whole = fill_new(step, count, drawn);
  jump(jumped, count * guess.words_per_element + guess.extra_words);
  Step trial = step;
  trial.target = Geometry::of(whole);
  trial.draw = Draw{step.draw->argument, start, guess.words_per_element};
  auto parts = allocate(whole.nbytes(), c10::kCPU);
  draw_in_order(trial, parts, 0, count / 3);
  draw_in_order(trial, parts, count / 3, count - 1);
  draw_in_order(trial, parts, count - 1, count);
  bool holds = same_state(drawn, jumped) && std::memcmp(parts.data(), whole.const_data_ptr(), whole.nbytes()) == 0;
  return holds ? std::optional(guess) : std::nullopt;
}

std::optional<DrawCount> draw_count(const Step& step) {
  if (!step.target.is_contiguous() || step.target.numel() < kGroup || !c10::isFloatingType(step.target.dtype))
    return std::nullopt;
  using Key = std::tuple<std::string, c10::ScalarType, int64_t>;
  static auto& measured = *new std::map<Key, std::optional<DrawCount>>;  // Under the recipe lock.
  Key key{step.op.operator_name().name, step.target.dtype, step.target.numel() % kGroup};
  auto found = measured.find(key);
  if (found != measured.end()) return found->second;
  // With the default parameters: the user's may hide a difference, as a deviation of zero would.
  Step standard = step;
  const auto& schema = step.op.schema().arguments();
  for (size_t i = 0; i < schema.size(); ++i)
    if (schema[i].default_value()) standard.arguments[i] = *schema[i].default_value();
  return measured[key] = measure(standard, std::get<2>(key));
}

}  // namespace

std::optional<at::Generator> cpu_generator(const c10::IValue& argument) {
  auto generator = argument.isNone() ? at::detail::getDefaultCPUGenerator() : argument.toGenerator();
  if (!generator.defined() || typeid(*generator.unsafeGetGeneratorImpl()) != typeid(at::CPUGeneratorImpl))
    return std::nullopt;
  return generator;
}

void skip_draw(Step& step, at::Generator generator, bool may_jump) {
  auto count = may_jump ? draw_count(step) : std::nullopt;
  std::lock_guard lock(generator.mutex());
  step.draw->generator = generator.clone();
  auto after = generator.clone();
  if (count) {
    fill_new(step, 1, after);  // Bad parameters must raise now.
    step.draw->words_per_element = count->words_per_element;
    step.sliceable = true;
    jump(generator, step.target.numel() * count->words_per_element + count->extra_words);
    return;
  }
  fill(step, step.target.over(reserve(step.target.footprint().end, {})), after);
  cpu(generator).set_engine(cpu(after).engine());
  cpu(generator).set_next_float_normal_sample(cpu(after).next_float_normal_sample());
  cpu(generator).set_next_double_normal_sample(cpu(after).next_double_normal_sample());
}

// Plain threads, not OpenMP: they also work inside a parallel region and in a forked child.
void draw_elements(const Step& step, const c10::Storage& storage, int64_t first, int64_t last) {
  const int64_t parts = std::clamp<int64_t>((last - first) / kElementsPerThread, 1, at::get_num_threads());
  auto border = [&](int64_t part) { return first + (last - first) * part / parts; };
  std::vector<std::future<void>> others;
  for (int64_t part = 0; part < parts - 1; ++part) {
    others.push_back(std::async(std::launch::async, [&, part] {
      BareKernels bare;
      std::fesetenv(&step.floating_point);
      draw_in_order(step, storage, border(part), border(part + 1));
    }));
  }
  draw_in_order(step, storage, border(parts - 1), last);
  for (auto& other : others) other.get();
}

}  // namespace memkit::lazy
