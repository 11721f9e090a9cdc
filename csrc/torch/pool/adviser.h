// Says which resident cell an account can best do without, and which absent one it will need next.
//
// Time is counted in uses of state. Programs repeat themselves, so the last step's order of those uses predicts this
// one's. Any other cell is expected to stay unused for as long again as it has been. The cells that a tape holds are
// part of a plan, and small cells free next to nothing, so both go only when nothing else is left.
#pragma once

#include <unordered_map>

#include "core/use_order.h"
#include "torch/pool/cell.h"

namespace memkit::pool {

class Adviser {
 public:
  struct Advice {
    CellPtr cell;           // Null if no cell can be evicted.
    int64_t distance = -1;  // The time until its next use.
  };

  // Only resident cells are added. Adding one again files it anew, as after a change of its key or its holds.
  void add(const CellPtr& cell);
  void remove(Cell& cell);
  void note_use(const CellPtr& cell);
  // The key's earlier cell, if it still lives, is no longer state.
  void set_key(const CellPtr& cell, int64_t key);

  int64_t now() const { return order_.now(); }
  // The time after which the program repeats itself, or 0.
  int64_t period() const { return order_.period(); }
  bool expects(const Cell& cell) const { return cell.is_state() && order_.distance(cell.key) < UseOrder::kNever; }
  int64_t time_unused(const Cell& cell) const;
  Advice best_to_evict() const;
  // Whether evicting only cells that are needed later than `distance` would free `nbytes`.
  bool can_free(int64_t nbytes, int64_t distance) const;
  // Calls `visit(cell, distance)` for the coming uses of state, until it returns false.
  void predict(c10::function_ref<bool(const CellPtr&, int64_t)> visit) const;
  std::vector<CellPtr> resident_cells() const;

  bool hears_state = true;  // False during work that the next step will not repeat.

 private:
  UseOrder order_;
  std::unordered_map<int64_t, std::weak_ptr<Cell>> by_key_;
  std::list<CellPtr> state_;
  std::list<CellPtr> unplanned_, planned_, small_;  // In each, the longest unused comes first.
};

}  // namespace memkit::pool
