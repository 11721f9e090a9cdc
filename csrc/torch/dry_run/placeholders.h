// The storages of a dry run: memory that is counted and never touched, and what is known of each storage's values.
//
// A placeholder is an ordinary tensor, on the CPU or on CUDA, over host pages that the system has only promised. So
// autograd and composite operators treat it as they treat any other, and code that reads it behind the dispatcher's
// back finds zeros.
#pragma once

#include <ATen/core/Tensor.h>

namespace memkit::dry_run {

// Starts with an empty card of this capacity, and with no storage known.
void begin(int64_t capacity);
// The placeholders that are left raise from now on, when their bytes are asked for.
void end();
// Where the CPU's storages with made-up values begin and end.
std::vector<std::pair<uintptr_t, uintptr_t>> made_up_spans();

// With zeros for bytes. It is reported to meters and trackers as torch's allocator for that device would report it.
at::Tensor make(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype, c10::Device device);
// The same bytes, as a CPU tensor. For a CUDA tensor that `make` made.
at::Tensor on_host(const at::Tensor& tensor);

struct Card {
  int64_t allocated, reserved, most_allocated, most_reserved;
};

Card card();
void reset_card_peaks();
void empty_card_cache();
bool card_has_room(int64_t nbytes);

enum Flag : uint8_t {
  kSeen = 1,      // By an operator of the dry run.
  kBorn = 2,      // In the dry run.
  kMadeUp = 4,    // Its values are not those of the real run.
  kLeftOver = 8,  // From a dry run that has ended.
  kChosen = 16,   // Made up, but so that shapes can be taken from it. See `dry_run/_choices.py`.
};

// Of the tensor's storage. They are only ever added. Returns all that it now has.
uint8_t add_flags(const at::TensorBase& tensor, uint8_t flags);

extern const char* const kLeftOverMessage;

}  // namespace memkit::dry_run
