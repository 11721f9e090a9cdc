// The Mersenne Twister, which is torch's CPU generator: skipping ahead, and drawing in bulk.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace memkit::mt19937 {

inline constexpr int kWords = 624;

struct State {
  std::array<uint32_t, kWords> words;
  uint32_t unread;  // Outputs left at the end of `words` before the next block is made.
};

// Leaves `state` exactly as drawing `count` 32-bit numbers would, in time that grows with log(count).
void discard(State& state, uint64_t count);

// Draws `count` numbers, many at a time.
void generate(State& state, uint32_t* out, size_t count);

}  // namespace memkit::mt19937
