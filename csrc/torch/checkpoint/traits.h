// What an operator does to memory, and whether running it again gives the same bits.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace memkit::checkpoint {

struct Traits {
  size_t hash;
  bool repeatable;                 // Given the same generator state.
  bool repeatable_on_accelerator;  // Where atomic additions land in any order.
  bool random;
  bool leaves_blank;    // Its result is uninitialized, and usually filled by a kernel that the dispatcher never sees.
  bool reads_no_bytes;  // It takes only the shape of its argument, as `zeros_like` does.
  bool fills;           // It writes its target without reading it.
  bool changes_shape;   // In place, and leaves the bytes alone.
  bool ignored;         // Not recorded.
  bool is_view;
  bool makes_results;  // Some are not declared aliases of an argument.
  std::vector<bool> writes;
  std::optional<size_t> training;  // The argument that turns on writes to the running statistics.
  std::vector<bool> writes_in_training;
  std::optional<size_t> generator;

  bool writes_to(size_t argument, c10::ArrayRef<c10::IValue> values) const {
    return writes[argument] || (writes_in_training[argument] && (!training || values[*training].toBool()));
  }
};

const Traits& traits_of(const c10::OperatorHandle& op);

}  // namespace memkit::checkpoint
