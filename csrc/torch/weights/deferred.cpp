// An optimizer makes many passes over its tensors, and each would move them all. So pointwise operators on managed
// tensors are put off. Those that share a tensor form a batch, which runs when one of its tensors is next needed: in
// the next forward pass, as a rule. Each tensor then moves once, and one that has died by then, such as a clipped
// gradient or a temporary, is never written back.
#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>

#include "core/forks.h"
#include "torch/current_stream.h"
#include "torch/ops/facts.h"
#include "torch/weights/offloader.h"
#include "torch/writes/watch.h"

namespace memkit::weights {

// Where a CPU kernel leaves vector code for scalar code, which may round otherwise.
enum class Tails { kAnywhere, kAtTheEnd, kAtEachThreadsEnd };

struct Batch {
  struct Operand {
    std::optional<ops::Position> position;  // None for the result.
    EntryPtr entry;
    at::Tensor unmanaged;  // Flat. With one of these, the batch runs at once.
    c10::ScalarType dtype;
    bool reads, writes;
  };
  struct Step {
    ops::CapturedCall call;
    std::vector<Operand> operands;
  };

  int64_t numel;
  int threads;
  c10::Stream stream;
  Tails tails;
  uint64_t process = forks::process();
  std::deque<Step> steps{};
  std::vector<EntryPtr> entries{};
};

namespace {

constexpr size_t kMostSteps = 256;
constexpr int64_t kLargestTileBytes = 32 << 20;  // Of all its tensors together.
constexpr int64_t kWidestVectorLoop = 128, kGrain = 32768;

std::optional<Tails> tails_of(const c10::OperatorHandle& op) {
  const auto& name = op.operator_name();
  auto has = [&](const char* fact) { return ops::listed(fact, name) != ops::Listed::kNo; };
  if (ops::facts_of(op).random || has("reduces_lists") ||
      std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out))
    return std::nullopt;
  if (has("rounds_anywhere")) return Tails::kAnywhere;
  if (has("takes_lists")) return name.name.starts_with("aten::_fused_") ? Tails::kAtTheEnd : Tails::kAtEachThreadsEnd;
  return has("arithmetic") || has("pointwise") ? std::optional(Tails::kAtEachThreadsEnd) : std::nullopt;
}

// A fused optimizer declares its gradients written, but writes them only to unscale them.
bool really_writes(const lazy::Call& call, const lazy::Operand& operand) {
  const auto& schema = call.op.schema();
  const bool is_gradient =
      schema.name().starts_with("aten::_fused_") && schema.arguments()[operand.position.argument].name() == "grads";
  return operand.written && !(is_gradient && call.argument("grad_scale").isNone());
}

bool keeps_its_layout(const lazy::Call& call, c10::Device device) {
  const auto& names = call.op.schema().arguments();
  for (size_t i = 0; i < names.size(); ++i) {
    const auto& value = call.arguments()[i];
    const auto& name = names[i].name();
    if (value.isNone()) continue;
    if ((name == "memory_format" && value.toMemoryFormat() != c10::MemoryFormat::Preserve) ||
        (name == "device" && value.toDevice() != device) || (name == "pin_memory" && value.toBool()) ||
        (name == "layout" && value.toLayout() != c10::kStrided) || (value.isList() && value.toListRef().size() > 1))
      return false;
  }
  return true;
}

// Runs the step on flat tensors, and returns its result, if it makes one.
at::Tensor run_step(const Batch::Step& step, c10::function_ref<at::Tensor(const Batch::Operand&)> tensor_of) {
  auto stack = ops::copy_arguments(step.call.arguments);
  for (const auto& operand : step.operands)
    if (operand.position) ops::put(stack, *operand.position, tensor_of(operand));
  step.call.run(stack);
  at::Tensor result;
  ops::for_each_tensor(stack, [&](const at::Tensor& tensor, ops::Position) { result = tensor; });
  return result;
}

struct Trial {
  at::Tensor result;
  std::vector<std::pair<ops::Position, at::Tensor>> operands;
};

// For the step's errors, the type of its result, and the writes that it counts in each operand's version. Torch counts
// those in another place for each kind of operator, so the trial passes through autograd as far as the caller would.
Trial try_on_one_element(const Batch::Step& step, c10::Device device, c10::DispatchKeySet callers_excluded_keys) {
  Trial trial;
  for (const auto& operand : step.operands)
    trial.operands.emplace_back(*operand.position, at::ones({1}, at::TensorOptions(operand.dtype).device(device)));
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - (c10::autograd_dispatch_keyset_with_ADInplaceOrView - callers_excluded_keys);
  c10::impl::ForceDispatchKeyGuard through_autograd(keys);
  trial.result = run_step(
      step, [&](const Batch::Operand& operand) { return trial.operands[&operand - &step.operands[0]].second; });
  return trial;
}

void count_writes(const lazy::Call& call, const Trial& trial) {
  for (const auto& operand : call.operands)
    for (const auto& [position, tried] : trial.operands)
      if (position.argument == operand.position.argument && !operand.tensor.is_inference())
        for (int64_t count = tried._version(); count > 0; --count) operand.tensor.unsafeGetTensorImpl()->bump_version();
}

// Elements [first, last) of `bytes_of`'s storages, which begin at element `origin`.
void run_step(const Batch::Step& step, int64_t origin, int64_t first, int64_t last,
              c10::function_ref<c10::Storage(const EntryPtr&)> bytes_of) {
  auto tensor_of = [&](const Batch::Operand& operand) {
    if (!operand.entry) return operand.unmanaged.narrow(0, first, last - first);
    return Geometry::contiguous({0}, operand.dtype)
        .elements(first - origin, last - origin)
        .over(bytes_of(operand.entry));
  };
  const auto result = run_step(step, tensor_of);
  if (!step.operands.back().position) tensor_of(step.operands.back()).copy_(result);
}

// Whether the batch reads the entry before it overwrites it, and whether it writes it.
std::pair<bool, bool> access_of(const Batch& batch, const EntryPtr& entry) {
  bool reads = false, writes = false;
  for (const auto& step : batch.steps) {
    for (const auto& operand : step.operands) reads |= operand.entry == entry && operand.reads && !writes;
    for (const auto& operand : step.operands) writes |= operand.entry == entry && operand.writes;
  }
  return {reads, writes};
}

size_t largest_result(const Batch& batch) {
  size_t largest = 0;
  for (const auto& step : batch.steps)
    if (!step.operands.back().position) largest = std::max(largest, step.operands.back().entry->size);
  return largest;
}

}  // namespace

bool Offloader::defer(const lazy::Call& call) {
  auto tails = tails_of(call.op);
  const auto& facts = ops::facts_of(call.op);
  if (!tails || (facts.makes_results && !manages_results(call)) || !keeps_its_layout(call, device_) ||
      call.is_under_dispatch_mode())
    return false;
  if (!device_.is_cpu()) tails = Tails::kAnywhere;
  const auto model = std::ranges::find_if(call.operands, &lazy::Operand::is_managed)->tensor;
  if (model.numel() < 2 || !model.is_non_overlapping_and_dense()) return false;

  const auto callers_excluded_keys = c10::impl::tls_local_dispatch_key_set().excluded_;
  ops::BareKernels bare;
  Batch::Step step{{call.op, call.arguments(), device_.type()}, {}};
  step.call.settings.grad = step.call.settings.autocast = false;
  size_t bytes = 0;
  bool must_run_now = false;
  for (const auto& operand : call.operands) {
    const auto& tensor = operand.tensor;
    const auto entry = entry_of(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    if (!entry && tensor.numel() == 1 && tensor.dim() <= model.dim() && !operand.written && !operand.has_recipe()) {
      ops::put(step.call.arguments, operand.position, (tensor.dim() ? tensor.view(1) : tensor).clone());
      continue;
    }
    if (!lie_alike(tensor, model) || tensor.device() != device_ || operand.has_recipe() ||
        (entry && (entry->lent || tensor.nbytes() != entry->size)) ||
        (operand.written && !lazy::Call::may_write(tensor)))
      return false;
    const bool overwrites = operand.written && (facts.overwrites || call.op.schema().name() == "aten::_foreach_copy_");
    step.operands.push_back({operand.position,
                             entry,
                             {},
                             tensor.scalar_type(),
                             !overwrites && !facts.reads_only_shapes,
                             really_writes(call, operand)});
    if (!entry)
      step.operands.back().unmanaged = Geometry::of(tensor).elements(0, tensor.numel()).over(tensor.storage());
    ops::put(step.call.arguments, operand.position, at::Tensor());
    bytes += entry ? entry->size : 0;
    must_run_now |= !entry;
  }
  const bool needs_no_loan = int64_t(bytes) <= room() && bytes <= options_.largest_own_need.value_or(bytes);
  if (must_run_now && needs_no_loan && !facts.makes_results) return false;

  const auto trial = try_on_one_element(step, device_, callers_excluded_keys);
  if (facts.makes_results && trial.result.dim() != 1) return false;
  for (const auto& operand : call.operands)
    if (really_writes(call, operand)) writes::announce(lazy::storage_of(operand.tensor));

  auto batch = std::make_shared<Batch>(Batch{model.numel(), at::get_num_threads(), current_stream(device_), *tails});
  auto can_join = [&](const Batch& other) {
    return other.numel == batch->numel && other.threads == batch->threads && other.stream == batch->stream &&
           other.process == batch->process && other.steps.size() < kMostSteps &&
           (other.tails == batch->tails || other.tails == Tails::kAnywhere || batch->tails == Tails::kAnywhere);
  };
  for (const auto& operand : step.operands) {
    if (!operand.entry || !operand.entry->deferred) continue;
    if (!can_join(*operand.entry->deferred)) catch_up(operand.entry);
    if (operand.entry->deferred) batch->tails = std::max(batch->tails, operand.entry->deferred->tails);
  }

  at::Tensor result;
  if (facts.makes_results) {
    auto geometry = Geometry::of(model);
    geometry.dtype = trial.result.scalar_type();
    const auto storage = new_storage(model.numel() * geometry.itemsize());
    step.operands.push_back({std::nullopt, add_entry(storage, {}), {}, geometry.dtype, false, true});
    result = lazy::adopt(geometry.over(storage));
  }
  for (const auto& operand : step.operands) {
    if (!operand.entry || operand.entry->deferred == batch) continue;
    const auto other = operand.entry->deferred;
    if (other) std::ranges::move(other->steps, std::back_inserter(batch->steps));
    for (const auto& entry : other ? other->entries : std::vector{operand.entry})
      batch->entries.push_back(entry), entry->deferred = batch;
    operand.entry->was_ever_written |= operand.writes;
  }
  batch->steps.push_back(std::move(step));
  if (must_run_now) {
    auto forget_the_step = c10::make_scope_exit([&] {
      if (!batch->steps.empty()) batch->steps.pop_back();
    });
    catch_up(EntryPtr(batch->entries[0]));
  }

  count_writes(call, trial);
  const auto& returns = call.op.schema().returns();
  if (returns.empty()) {
    torch::jit::drop(call.stack, call.arguments().size());
  } else if (!facts.makes_results) {
    call.answer(call.operands[0].tensor);
  } else {
    call.answer(call.arguments()[0].isList() ? c10::IValue(c10::List<at::Tensor>({result})) : c10::IValue(result));
  }
  return true;
}

bool Offloader::will_run_in_tiles(const Entry& entry) const {
  if (!entry.deferred) return false;
  int64_t bytes = largest_result(*entry.deferred);
  for (const auto& member : entry.deferred->entries) bytes += member->size;
  // A forked child has lost the threads, and tiles give their bits on any number.
  return bytes >= room() || entry.deferred->process != forks::process();
}

// If it fails, the steps that have not run stay in the batch, and nothing is lost.
void Offloader::catch_up(const EntryPtr& entry) {
  const auto batch = entry->deferred;
  if (!batch) return;
  ops::BareKernels bare;
  const auto stream = current_stream(device_);
  // In a forked child, OpenMP would wait for ever for the threads that stayed with the parent.
  if (batch->process != forks::process())
    for (auto& step : batch->steps) step.call.settings.threads = 1;
  if (stream != batch->stream) transfer::Transfer::end_of(batch->stream).order_before(stream);
  meter::Meter::leave_out(device_, [&] { will_run_in_tiles(*entry) ? run_in_tiles(*batch) : run_whole(*batch); });
  if (stream != batch->stream) transfer::Transfer::end_of(stream).order_before(batch->stream);
  drop_deferred(*entry);
}

void Offloader::drop_deferred(Entry& entry) {
  const auto batch = entry.deferred;
  if (!batch) return;
  batch->steps.clear();
  for (const auto& member : std::exchange(batch->entries, {})) {
    member->deferred.reset();
    if (!member->storage) remove(member);
  }
}

void Offloader::drop_deferred_if_unseen(Entry& entry) {
  if (entry.deferred &&
      std::ranges::none_of(entry.deferred->entries, [](const auto& member) { return member->storage; }))
    drop_deferred(entry);
}

void Offloader::run_whole(Batch& batch) {
  Use use(*this, batch.entries, std::max<size_t>(largest_result(batch), 1));
  for (const auto& entry : batch.entries) {
    const auto [reads, writes] = access_of(batch, entry);
    if (reads) use.bytes(entry, writes);
  }
  prefetch();
  for (; !batch.steps.empty(); batch.steps.pop_front()) {
    const auto& step = batch.steps.front();
    for (const auto& operand : step.operands)
      if (operand.entry) use.bytes(operand.entry, operand.writes, /*overwrites=*/operand.writes && !operand.reads);
    run_step(step, 0, 0, batch.numel, [](const EntryPtr& entry) { return entry->buffer.resident; });
  }
}

// Each element must meet the code that it meets in the whole. A CPU kernel gives each thread an equal share, and ends
// each share in scalar code. So tiles are cut within those shares, in lengths that leave no other scalar code.
void Offloader::run_in_tiles(Batch& batch) {
  struct Member {
    EntryPtr entry;
    int64_t itemsize;
    bool reads;
    transfer::Stored next_home{};
  };
  std::vector<Member> members;
  int64_t element_bytes = largest_result(batch) / batch.numel;
  for (const auto& entry : batch.entries) {
    const auto [reads, writes] = access_of(batch, entry);
    auto& member = members.emplace_back(Member{entry, int64_t(entry->size) / batch.numel, reads});
    if (entry->key >= 0) order_.note(entry->key);
    evict(entry);
    if (writes && entry->storage)
      member.next_home = manager_.engine().new_home(entry->size, manager_.misalignment(entry->buffer), budget_.folder);
    element_bytes += member.itemsize;
  }
  const int64_t parallel = batch.threads * kGrain;
  int64_t length = std::min(room() / 2, kLargestTileBytes) / element_bytes;
  length = length >= parallel ? length / parallel * parallel
                              : std::max<int64_t>(length / kWidestVectorLoop, 1) * kWidestVectorLoop;
  const bool by_thread = batch.tails == Tails::kAtEachThreadsEnd;
  const int64_t shares = by_thread ? std::min<int64_t>(batch.threads, at::divup(batch.numel, kGrain)) : 1;
  const int64_t share = at::divup(batch.numel, shares);
  auto end_of = [&](int64_t first) { return std::min({first + length, (first / share + 1) * share, batch.numel}); };

  // One tile arrives or leaves while the other is computed.
  Use use(*this, {}, 2 * length * element_bytes);
  using Tile = std::vector<residency::Buffer>;
  Tile tile, next;
  auto free = [&](Tile& buffers) {
    for (auto& buffer : buffers) manager_.evict(budget_, buffer);
    buffers.clear();
  };
  auto free_both = c10::make_scope_exit([&] { free(tile), free(next); });
  auto start = [&](int64_t first) {
    for (const auto& member : members) {
      const Range part{size_t(first * member.itemsize), size_t(end_of(first) * member.itemsize)};
      next.push_back(member.reads ? fetch_part(*member.entry, part, /*urgent=*/device_.is_cpu()) : residency::Buffer());
      if (!member.reads) manager_.allocate(budget_, next.back(), part.size());
    }
  };
  start(0);
  for (int64_t first = 0, last; first < batch.numel; first = last) {
    last = end_of(first);
    tile.swap(next);
    for (auto& buffer : tile) manager_.use(budget_, buffer, current_stream(device_));
    auto bytes_of = [&](const EntryPtr& entry) {
      return tile[std::ranges::find(members, entry, &Member::entry) - members.begin()].resident;
    };
    for (int64_t begin = first, end; begin < last; begin = end) {
      // What is left over runs on one thread.
      const int64_t even = (last - begin) / parallel * parallel;
      end = !by_thread ? last : even ? begin + even : std::min(last, begin + kGrain - kWidestVectorLoop);
      for (const auto& step : batch.steps) run_step(step, first, begin, end, bytes_of);
    }
    if (last < batch.numel) start(last);
    for (size_t i = 0; i < members.size(); ++i)
      if (members[i].next_home.value)
        manager_.write_part(budget_, tile[i], members[i].next_home, first * members[i].itemsize);
    free(tile);
  }
  for (auto& member : members)
    if (member.next_home.value && member.next_home.value->extent) member.next_home.written.wait();
  for (auto& member : members)
    if (member.next_home.value) member.entry->buffer.home = std::move(member.next_home);
  batch.steps.clear();
}

}  // namespace memkit::weights
