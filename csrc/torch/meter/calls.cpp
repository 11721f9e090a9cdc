#include "torch/meter/calls.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <deque>
#include <map>

#include "torch/meter/leaf_mutex.h"

namespace memkit::meter {
namespace {

// Nodes older than this many module boundaries belong to no module.
constexpr size_t kMostBoundaries = 1 << 16;

struct Boundaries {
  using Key = std::pair<uint64_t, uint64_t>;  // A thread, and the sequence number of its next node.
  std::map<Key, Owner> owners;
  std::deque<Key> by_age;
}& boundaries = *new Boundaries;

struct Frame {
  std::shared_ptr<OpenCall> call;
  Frame* outer;
};

// A plain pointer, because a thread still frees tensors while its thread-local objects are being destroyed.
thread_local Frame* top_frame = nullptr;

at::CallbackHandle follower = 0;
void (*on_accumulated)(const at::Tensor&) = nullptr;

void push(Place place) { top_frame = new Frame{std::make_shared<OpenCall>(place), top_frame}; }

void pop() {
  if (!top_frame) return;
  top_frame->call->returned = true;
  delete std::exchange(top_frame, top_frame->outer);
}

void mark_boundary() {
  const Boundaries::Key key(at::RecordFunction::currentThreadId(), at::sequence_number::peek());
  std::lock_guard lock(leaf_mutex());
  if (!boundaries.owners.insert_or_assign(key, top_frame ? top_frame->call->place.owner : 0).second) return;
  boundaries.by_age.push_back(key);
  if (boundaries.by_age.size() <= kMostBoundaries) return;
  boundaries.owners.erase(boundaries.by_age.front());
  boundaries.by_age.pop_front();
}

Owner maker_of(const torch::autograd::Node& node) {
  std::lock_guard lock(leaf_mutex());
  auto found = boundaries.owners.upper_bound({node.thread_id(), node.sequence_nr()});
  if (found == boundaries.owners.begin()) return 0;
  return (--found)->first.first == node.thread_id() ? found->second : 0;
}

// Torch opens two ranges for a node. The outer one, which has no sequence number, also covers its hooks, the sums of
// its results and the release of its saved tensors.
std::unique_ptr<at::ObserverContext> begin_range(const at::RecordFunction& range) {
  const std::string_view name = range.name();
  if (name.starts_with("autograd::engine::evaluate_function")) {
    const auto node = torch::autograd::get_current_node();
    push({node ? maker_of(*node) : 0, Phase::kBackward});
  } else if (name.starts_with("Optimizer.step#")) {
    push({0, Phase::kStep});
  } else {
    return nullptr;
  }
  struct Pushed : at::ObserverContext {};
  return std::make_unique<Pushed>();
}

void end_range(const at::RecordFunction& range, at::ObserverContext* pushed) {
  if (pushed) return pop();
  if (range.scope() != at::RecordScope::BACKWARD_FUNCTION) return;
  // At the inner range, since a hook may use the gradient and drop it before the outer one ends.
  const auto node = torch::autograd::get_current_node();
  if (const auto* sink = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get())) on_accumulated(sink->variable);
}

}  // namespace

const std::shared_ptr<OpenCall>& current_call() {
  static const auto& none = *new std::shared_ptr<OpenCall>;
  return top_frame ? top_frame->call : none;
}

void enter_module(Owner owner) {
  push({owner, Phase::kForward});
  mark_boundary();
}

void leave_module() {
  pop();
  mark_boundary();
}

void start_following(void (*accumulated)(const at::Tensor&)) {
  on_accumulated = accumulated;
  follower = at::addGlobalCallback(at::RecordFunctionCallback(&begin_range, &end_range)
                                       .scopes({at::RecordScope::BACKWARD_FUNCTION, at::RecordScope::USER_SCOPE}));
}

void stop_following() {
  at::removeCallback(follower);
  std::lock_guard lock(leaf_mutex());
  boundaries = {};
}

}  // namespace memkit::meter
