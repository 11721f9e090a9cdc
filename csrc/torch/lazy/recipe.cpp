#include "torch/lazy/recipe.h"

#include <atomic>

namespace memkit::lazy {

static std::atomic<uint64_t> values_made;

Value::Value(size_t nbytes, c10::Device device) : nbytes(nbytes), device(device), id(values_made++) {}

// A long history would overflow the stack if each value destroyed the next, so the outermost one does it in a loop.
Value::~Value() {
  thread_local std::vector<ValuePtr>* outermost = nullptr;
  std::vector<ValuePtr> own;
  auto& doomed = outermost ? *outermost : own;
  doomed.push_back(std::move(previous));
  if (step)
    for (auto& source : step->sources) doomed.push_back(std::move(source.value));
  if (outermost) return;
  outermost = &own;
  while (!own.empty()) {
    ValuePtr next = std::move(own.back());
    own.pop_back();
  }
  outermost = nullptr;
}

}  // namespace memkit::lazy
