#include "torch/lazy/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include "core/mt19937.h"
#include "core/plain_threads.h"
#include "torch/lazy/buffers.h"
#include "torch/lazy/vector_draws.h"

namespace memkit::lazy {
namespace {

// Torch turns uniform numbers into normal ones in groups, and draws the last group again if it is not full.
constexpr int64_t kGroup = 16;
// Drawing this many takes about as long as starting a thread and jumping there.
constexpr int64_t kElementsPerThread = 1 << 18;

at::CPUGeneratorImpl& cpu(const at::Generator& generator) { return *generator.get<at::CPUGeneratorImpl>(); }

template <class Change>
void change_state(const at::Generator& generator, Change change) {
  auto engine = cpu(generator).engine();
  auto data = engine.data();
  mt19937::State state{data.state_, static_cast<uint32_t>(data.left_ - 1)};
  change(state);
  data.state_ = state.words;
  data.left_ = state.unread + 1;
  data.next_ = mt19937::kWords - state.unread;
  engine.set_data(data);
  cpu(generator).set_engine(engine);
}

void jump(const at::Generator& generator, uint64_t words) {
  if (words > 0) change_state(generator, [&](auto& state) { mt19937::discard(state, words); });
}

bool same_state(const at::Generator& a, const at::Generator& b) {
  auto x = cpu(a).engine().data(), y = cpu(b).engine().data();
  return x.state_ == y.state_ && x.left_ == y.left_ && x.next_ == y.next_ &&
         cpu(a).next_float_normal_sample() == cpu(b).next_float_normal_sample() &&
         cpu(a).next_double_normal_sample() == cpu(b).next_double_normal_sample();
}

void fill(const Step& step, at::Tensor target, const at::Generator& generator) {
  auto stack = step.call.arguments;
  stack[step.written->argument] = std::move(target);
  stack[*step.call.random->argument] = generator;
  step.call.op.callBoxed(stack);
}

at::Tensor fill_new(const Step& step, int64_t count, const at::Generator& generator) {
  auto geometry = Geometry::contiguous({count}, step.target.dtype);
  auto tensor = geometry.over(allocate(geometry.footprint().end, c10::kCPU));
  fill(step, tensor, generator);
  return tensor;
}

bool is_normal(const Step& step) { return step.call.op.operator_name().name == "aten::normal_"; }

void fill_with_vectors(const Step& step, const at::Tensor& target, const at::Generator& generator) {
  Distribution distribution{is_normal(step), step.call.arguments[1].toDouble(), step.call.arguments[2].toDouble()};
  change_state(generator, [&](auto& state) {
    draw_with_vectors(distribution, state, step.target.dtype, target.mutable_data_ptr(), target.numel());
  });
}

// Draws the part with one generator. A group that the part only touches goes through a scratch tensor.
void draw_in_order(const Step& step, const Window& window, int64_t first, int64_t last) {
  const int64_t count = step.target.numel(), last_group = count / kGroup * kGroup - kGroup;
  auto group_start = [&](int64_t i) { return i == count ? i : std::min(i / kGroup * kGroup, last_group); };
  auto generator = step.call.random->before.clone();
  int64_t at = group_start(first);
  jump(generator, at * step.draw.words_per_element);
  while (at < last) {
    int64_t end = group_start(last);
    if (at >= first && end > at && at < last_group && step.draw.with_vectors) {
      end = std::min(end, last_group);
      fill_with_vectors(step, window.over(step.target.elements(at, end)), generator);
    } else if (at >= first && end > at) {
      fill(step, window.over(step.target.elements(at, end)), generator);
    } else {
      end = at == last_group ? count : at + kGroup;
      int64_t from = std::max(at, first), to = std::min(end, last);
      window.over(step.target.elements(from, to))
          .copy_(fill_new(step, end - at, generator).slice(0, from - at, to - at));
    }
    at = end;
  }
}

struct DrawRule {
  int words_per_element, extra_words;
  bool with_vectors;
};

// Whether a jump, and a drawing in parts, both equal the real thing, on a size that torch would split between threads.
bool holds(DrawRule rule, Step step, std::pair<double, double> parameters, int64_t remainder) {
  const int64_t count = (1 << 16) + remainder;
  auto start = at::detail::createCPUGenerator(1);
  cpu(start).set_next_float_normal_sample(0.25f);
  cpu(start).set_next_double_normal_sample(0.5);
  step.call.arguments[1] = parameters.first;
  step.call.arguments[2] = parameters.second;
  step.target = Geometry::contiguous({count}, step.target.dtype);
  step.call.random->before = start;
  step.draw = {rule.words_per_element, rule.with_vectors};

  auto drawn = start.clone(), jumped = start.clone();
  auto whole = fill_new(step, count, drawn);
  jump(jumped, count * rule.words_per_element + rule.extra_words);
  const Window parts{allocate(whole.nbytes(), c10::kCPU)};
  draw_in_order(step, parts, 0, count / 3);
  draw_in_order(step, parts, count / 3, count - 1);
  draw_in_order(step, parts, count - 1, count);
  return same_state(drawn, jumped) && std::memcmp(parts.bytes.data(), whole.const_data_ptr(), whole.nbytes()) == 0;
}

// Draw counts vary with the dtype, the size and the torch version, so they are measured and then put to the test.
// The parameters are our own, because the user's may hide a difference, as a deviation of zero would.
std::optional<DrawRule> measure(const Step& step, int remainder) {
  auto words_for = [&](int count) -> int {
    auto generator = at::detail::createCPUGenerator(1);
    fill_new(step, count, generator);
    return cpu(generator).engine().data().next_;
  };
  const int per_element = words_for(2 * kGroup) / (2 * kGroup), ragged = 2 * kGroup + remainder;
  DrawRule rule{per_element, words_for(ragged) - per_element * ragged, can_draw_with_vectors(step.target.dtype)};
  if (rule.words_per_element == 0 || rule.extra_words < 0) return std::nullopt;
  // With the last pair, rounding often reaches the upper bound of a uniform distribution.
  const std::pair<double, double> parameters[] = {{-0.3, 1.7}, {0, 1}, {1000.01, 1000.02}};
  if (rule.with_vectors &&
      std::ranges::all_of(parameters, [&](auto pair) { return holds(rule, step, pair, remainder); }))
    return rule;
  rule.with_vectors = false;
  return holds(rule, step, parameters[0], remainder) ? std::optional(rule) : std::nullopt;
}

std::optional<DrawRule> draw_rule(const Step& step) {
  if (!step.target.is_contiguous() || step.target.numel() < kGroup || !c10::isFloatingType(step.target.dtype))
    return std::nullopt;
  using Key = std::tuple<bool, c10::ScalarType, int>;
  static auto& measured = *new std::map<Key, std::optional<DrawRule>>;  // Under the recipe lock.
  Key key{is_normal(step), step.target.dtype, step.target.numel() % kGroup};
  auto found = measured.find(key);
  return found != measured.end() ? found->second : measured[key] = measure(step, std::get<2>(key));
}

// How far a kernel moves a GPU's generator depends on the card and on the torch, so the kernel itself moves it.
void draw_into_scratch_memory(Step& step, at::Generator generator, c10::Device device) {
  const auto scratch = step.target.over(allocate(step.target.footprint().end, device));
  std::lock_guard lock(generator.mutex());
  step.call.random->before = generator.clone();
  // This one has the same state under another lock. Setting the offset would make cuDNN's RNNs seed their dropout
  // again.
  fill(step, scratch, generator.graphsafe_get_state());
}

}  // namespace

std::optional<at::Generator> generator_for(const c10::IValue& argument, c10::Device device) {
  if (device.is_cuda()) {
    auto generator = argument.isNone() ? at::globalContext().defaultGenerator(device) : argument.toGenerator();
    return generator.defined() && generator.device().is_cuda() ? std::optional(generator) : std::nullopt;
  }
  auto generator = argument.isNone() ? at::detail::getDefaultCPUGenerator() : argument.toGenerator();
  const auto* impl = generator.unsafeGetGeneratorImpl();
  if (!impl || typeid(*impl) != typeid(at::CPUGeneratorImpl)) return std::nullopt;
  return generator;
}

void skip_draw(Step& step, at::Generator generator, c10::Device device, bool may_jump) {
  if (!device.is_cpu()) return draw_into_scratch_memory(step, generator, device);
  const DrawRule rule = may_jump ? draw_rule(step).value_or(DrawRule{}) : DrawRule{};
  std::lock_guard lock(generator.mutex());
  step.call.random->before = generator.clone();
  auto after = generator.clone();
  if (rule.words_per_element > 0) {
    fill_new(step, 1, after);  // Bad parameters must raise now.
    step.draw.words_per_element = rule.words_per_element;
    step.draw.with_vectors = rule.with_vectors;
    step.sliceable = true;
    jump(generator, step.target.numel() * rule.words_per_element + rule.extra_words);
    return;
  }
  fill(step, step.target.over(reserve(step.target.footprint().end, {})), after);
  cpu(generator).set_engine(cpu(after).engine());
  cpu(generator).set_next_float_normal_sample(cpu(after).next_float_normal_sample());
  cpu(generator).set_next_double_normal_sample(cpu(after).next_double_normal_sample());
}

void draw_elements(const Step& step, const Window& window, int64_t first, int64_t last) {
  share_among_threads(first, last, kElementsPerThread, at::get_num_threads(), [&](int64_t begin, int64_t end) {
    BareKernels bare;
    std::fesetenv(&step.call.settings.floating_point);
    draw_in_order(step, window, begin, end);
  });
}

}  // namespace memkit::lazy
