#include "torch/pool/adviser.h"

namespace memkit::pool {
namespace {

constexpr int64_t kFurthestPrediction = 256;

CellPtr first_without_lease(const std::list<CellPtr>& queue) {
  const auto found = std::ranges::find_if(queue, [](const CellPtr& cell) { return cell->leases == 0; });
  return found == queue.end() ? nullptr : *found;
}

}  // namespace

void Adviser::add(const CellPtr& cell) {
  auto* queue = &unplanned_;
  if (cell->is_state()) {
    queue = &state_;
  } else if (cell->size < Cell::kSmall) {
    queue = &small_;
  } else if (cell->tape_holds > 0) {
    queue = &planned_;
  }
  if (cell->queue) {
    queue->splice(queue->end(), *cell->queue, cell->place_in_queue);
  } else {
    cell->place_in_queue = queue->insert(queue->end(), cell);
  }
  cell->queue = queue;
  cell->last_use = order_.now();
}

void Adviser::remove(Cell& cell) {
  if (auto* queue = std::exchange(cell.queue, nullptr)) queue->erase(cell.place_in_queue);
}

void Adviser::note_use(const CellPtr& cell) {
  if (cell->is_state()) {
    if (hears_state) order_.note(cell->key);
  } else if (cell->queue) {
    add(cell);
  }
}

void Adviser::set_key(const CellPtr& cell, int64_t key) {
  const auto earlier = std::exchange(by_key_[key], cell).lock();
  if (earlier && earlier != cell && earlier->key == key && earlier->account == cell->account) {
    earlier->key = -1;
    if (earlier->queue) add(earlier);
  }
  cell->key = key;
  if (cell->queue) add(cell);
}

int64_t Adviser::time_unused(const Cell& cell) const {
  return now() - std::max(cell.last_use, cell.is_state() ? order_.latest_use(cell.key) : 0);
}

Adviser::Advice Adviser::best_to_evict() const {
  Advice best;
  if (const auto oldest = first_without_lease(unplanned_)) best = {oldest, order_.now() - oldest->last_use};
  for (const auto& cell : state_) {
    if (cell->leases > 0) continue;
    if (const int64_t distance = order_.distance(cell->key); distance > best.distance) best = {cell, distance};
  }
  if (best.cell) return best;
  const auto planned = first_without_lease(planned_);
  return {planned ? planned : first_without_lease(small_), 0};
}

bool Adviser::can_free(int64_t nbytes, int64_t distance) const {
  for (const auto& cell : unplanned_) {
    if (nbytes <= 0 || order_.now() - cell->last_use <= distance) break;
    if (cell->leases == 0) nbytes -= cell->size;
  }
  for (const auto& cell : state_) {
    if (nbytes <= 0) break;
    if (cell->leases == 0 && order_.distance(cell->key) > distance) nbytes -= cell->size;
  }
  return nbytes <= 0;
}

void Adviser::predict(c10::function_ref<bool(const CellPtr&, int64_t)> visit) const {
  order_.predict([&](int64_t key, int64_t distance) {
    const auto found = by_key_.find(key);
    const auto cell = found == by_key_.end() ? nullptr : found->second.lock();
    const bool is_current = cell && cell->key == key;
    return distance < kFurthestPrediction && (!is_current || visit(cell, distance));
  });
}

std::vector<CellPtr> Adviser::resident_cells() const {
  std::vector<CellPtr> cells;
  for (const auto* queue : {&state_, &unplanned_, &planned_, &small_})
    cells.insert(cells.end(), queue->begin(), queue->end());
  return cells;
}

}  // namespace memkit::pool
