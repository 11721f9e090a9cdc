#include "torch/tracking/calls.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <map>
#include <vector>

#include "torch/locks.h"
#include "torch/tracking/sites.h"

namespace memkit::meter {
namespace {

// Nodes older than this many module boundaries, or made by older threads than these, belong to no module.
constexpr size_t kMostBoundaries = 1 << 16;
constexpr size_t kMostThreads = 256;

struct Boundary {
  uint64_t next_node;  // A sequence number.
  Owner owner;
};

// By thread. One array each: small blocks that outlive the tensors around them would keep malloc from reusing the
// holes that those leave, and the process would grow by megabytes in each step.
auto& boundaries = *new std::map<uint64_t, std::vector<Boundary>>;

struct Frame {
  Place place;
  const torch::autograd::Node* node;  // The one that was running when the call began, as when a checkpoint recomputes.
  uint64_t era;
  Frame* outer;
  std::shared_ptr<std::atomic<bool>> returned = std::make_shared<std::atomic<bool>>(false);
};

// A plain pointer, because a thread still frees tensors while its thread-local objects are being destroyed.
thread_local Frame* top_frame = nullptr;
// Ends with the following. A call that is open then, or was interrupted, never reports its return.
std::atomic<uint64_t> era = 0;

at::CallbackHandle follower = 0;
std::atomic<uint64_t> nodes_run = 0;
void (*on_accumulated)(const at::Tensor&) = nullptr;

void pop() {
  *top_frame->returned = true;
  delete std::exchange(top_frame, top_frame->outer);
}

Frame* innermost() {
  while (top_frame && top_frame->era != era) pop();
  return top_frame;
}

void enter(Place place) { top_frame = new Frame{place, torch::autograd::get_current_node().get(), era, innermost()}; }

void leave(Place place) {
  auto* frame = innermost();
  while (frame && frame->place != place) frame = frame->outer;
  if (!frame) return;
  for (const auto* outer = frame->outer; top_frame != outer;) pop();
}

void mark_boundary() {
  const Boundary boundary{at::sequence_number::peek(), current_module()};
  std::lock_guard lock(locks::watchers);
  if (boundaries.size() > kMostThreads) boundaries.erase(boundaries.begin());
  auto& own = boundaries[at::RecordFunction::currentThreadId()];
  if (!own.empty() && own.back().next_node == boundary.next_node) own.pop_back();
  if (own.size() == 2 * kMostBoundaries) own.erase(own.begin(), own.begin() + kMostBoundaries);
  own.push_back(boundary);
}

Owner maker_of(const torch::autograd::Node& node) {
  const auto thread = boundaries.find(node.thread_id());
  // A node that accumulates into a leaf draws no number.
  if (thread == boundaries.end() || node.sequence_nr() == UINT64_MAX) return 0;
  const auto after = std::ranges::upper_bound(thread->second, node.sequence_nr(), {}, &Boundary::next_node);
  return after == thread->second.begin() ? 0 : std::prev(after)->owner;
}

constexpr Place kStep{0, Phase::kStep};

// A range and not a pair of optimizer hooks, because it also ends when the step raises.
std::unique_ptr<at::ObserverContext> begin_range(const at::RecordFunction& range) {
  if (!std::string_view(range.name()).starts_with("Optimizer.step#")) return nullptr;
  enter(kStep);
  struct Entered : at::ObserverContext {};
  return std::make_unique<Entered>();
}

void end_range(const at::RecordFunction& range, at::ObserverContext* entered) {
  if (entered) return leave(kStep);
  if (range.scope() != at::RecordScope::BACKWARD_FUNCTION) return;
  ++nodes_run;
  const auto node = torch::autograd::get_current_node();
  if (const auto* sink = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get())) on_accumulated(sink->variable);
}

}  // namespace

Call current_call() {
  const auto node = torch::autograd::get_current_node();
  if (const auto* frame = innermost(); frame && frame->node == node.get()) return {frame->place, frame->returned};
  return node ? Call{{maker_of(*node), Phase::kBackward}} : Call{};
}

Owner current_module() { return innermost() ? top_frame->place.owner : 0; }

void enter_module(Owner owner) {
  if (!innermost()) note_site("");
  enter({owner, Phase::kForward});
  mark_boundary();
}

void leave_module(Owner owner) {
  leave({owner, Phase::kForward});
  mark_boundary();
}

void start_following(void (*accumulated)(const at::Tensor&)) {
  on_accumulated = accumulated;
  start_noting_sites();
  follower = at::addGlobalCallback(at::RecordFunctionCallback(&begin_range, &end_range)
                                       .scopes({at::RecordScope::BACKWARD_FUNCTION, at::RecordScope::USER_SCOPE}));
}

void stop_following() {
  at::removeCallback(follower);
  stop_noting_sites();
  ++era;
  std::lock_guard lock(locks::watchers);
  boundaries.clear();
}

uint64_t backward_nodes() { return nodes_run; }

}  // namespace memkit::meter
