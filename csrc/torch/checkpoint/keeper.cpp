#include "torch/checkpoint/keeper.h"

#include "torch/compat.h"

namespace memkit::checkpoint {

Keeper::Keeper(Tape& tape, std::vector<std::shared_ptr<Guide>> guides, bool hoard)
    : tape_(tape), guides_(std::move(guides)), hoard_(hoard && tape.device.is_cpu()) {}

Guide::Fate Keeper::fate(int value) const {
  return guides_.empty() || size_t(value) >= guides_[0]->fates.size() ? Guide::kDrop : guides_[0]->fates[value];
}

bool Keeper::can_drop(int value) const { return tape_.values[value].held && !tape_.values[value].fixed(); }

void Keeper::check_guides(size_t position, const Op& op) {
  if (guides_.empty()) return;
  const auto followed = guides_[0];
  std::erase_if(guides_, [&](const auto& guide) {
    return position >= guide->structure.size() || guide->structure[position] != op.structure ||
           guide->elements[position] < op.elements;
  });
  if (!guides_.empty() && guides_[0]->elements[position] != op.elements) exact_ = false;
  if (hoards() || (!guides_.empty() && guides_[0] == followed)) return;
  for (size_t value = 0; value < tape_.values.size(); ++value)
    if (can_drop(value) && fate(value) == Guide::kDrop) tape_.drop(value);
}

void Keeper::consider(int index, const c10::Storage& storage) {
  const Value& value = tape_.values[index];
  const bool saved = tape_.buffers[value.buffer].tickets > 0;
  if (value.fixed() ? saved : fate(index) != Guide::kDrop || (saved && hoards())) tape_.hold(index, storage);
}

void Keeper::program_released(int value) {
  if (fate(value) < Guide::kPark || !can_drop(value)) return;
  tape_.values[value].parked = tape_.park(bytes_of(tape_.values[value].held));
  if (fate(value) == Guide::kPark) tape_.drop(value);
}

// The oldest go first, since the backward pass needs them last, and those that a guide wants go last of all.
void Keeper::make_room(size_t nbytes) {
  auto fits = [&] { return tape_.meter.current() + int64_t(nbytes) <= tape_.budget; };
  if (fits()) return;
  std::lock_guard lock(tape_mutex);
  for (bool wanted_too : {false, true}) {
    for (size_t value = 0; value < tape_.values.size(); ++value) {
      if (!can_drop(value) || (!wanted_too && fate(value) != Guide::kDrop)) continue;
      if (compat::has_other_owners(tape_.values[value].held)) continue;
      const int64_t before = tape_.meter.current();
      tape_.drop(value);
      tape_.meter.overlook(before - tape_.meter.current());
      if (fits()) return;
    }
  }
}

}  // namespace memkit::checkpoint
