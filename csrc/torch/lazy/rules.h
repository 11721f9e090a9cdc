// How each operator is treated, by what `ops/table.h` says of it. One that is not listed there runs for real.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace memkit::lazy {

enum class Kind {
  kReal,       // Not an ATen operator, so it may do anything with its arguments.
  kOpaque,     // Runs now. Inside a block its inputs have their bytes only meanwhile.
  kReader,     // The same, and known to read nothing outside its arguments' own elements.
  kComposite,  // Made of other operators, which get their own treatment.
  kFactory,    // The same, and worth entering even with no lazy argument.
  kEmpty,      // Makes a lazy storage.
  kSequence,   // A factory whose size follows from its arguments.
  kView,       // Handles metadata only.
  kSetData,    // The check at the start of `tensor.data = other`.
  kSet,        // `tensor.set_(other)`.
  kIsPinned,   // Answered without the bytes.

  // From here on, the kinds that are recorded.
  kFill,        // Overwrites its target with a constant.
  kCopy,        // Overwrites its target with another tensor.
  kDraw,        // Overwrites its target with random numbers, in order.
  kOpaqueDraw,  // The same, with a number of draws that is not known ahead.
  kArithmetic,  // Pointwise, and rounded the same in vector and in scalar code.
  kPointwise,   // Any other whose errors depend on dtypes, shapes and scalars, and never on the elements.
  kRunTwice,    // Deterministic. Runs once now for its shapes and errors, and again when its result is needed.
};

// Only after `install_kernels`.
Kind kind_of(const c10::OperatorHandle& op);

// Every ATen operator, each now with a kind.
std::vector<c10::OperatorHandle> classify_operators();

}  // namespace memkit::lazy
