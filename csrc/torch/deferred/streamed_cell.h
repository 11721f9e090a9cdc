// A cell that goes through the tile loop from its home, and if it is written, to a new one. So if the loop fails, the
// cell has not changed. All of this needs a `pool::Lock`.
#pragma once

#include "torch/pieces/ports.h"
#include "torch/pool/exposure.h"

namespace memkit::deferred {

class StreamedCell {
 public:
  StreamedCell(pool::CellPtr cell, bool reads, bool writes) : cell_(std::move(cell)) {
    auto& account = *cell_->account;
    account.adviser().note_use(cell_);
    reads ? pool::evict_to_read_in_parts(cell_) : account.evict(cell_);
    from_ = cell_->buffer.home;
    auto& mover = account.mover();
    if (writes) to_ = mover.engine().new_home(cell_->size, mover.misalignment(cell_->buffer), mover.folder());
  }
  StreamedCell(const StreamedCell&) = delete;

  std::unique_ptr<pieces::Port> port(bool reads, bool writes) {
    return std::make_unique<pieces::HomePort>(*cell_->account, from_, reads, writes && to_.value ? &to_ : nullptr);
  }

  // Once all tiles have been given.
  void finish() {
    if (!to_.value) return;
    cell_->account->evict(cell_);  // Another thread may have fetched it ahead.
    cell_->buffer.home = std::move(to_);
    cell_->note_write();
  }

 private:
  const pool::CellPtr cell_;
  tiers::Stored from_, to_;
};

}  // namespace memkit::deferred
