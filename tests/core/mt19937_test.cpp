// The oracle is the standard library's generator, drawing one number at a time.
#include "core/mt19937.h"

#include <random>

#include "check.h"

using memkit::mt19937::kWords;
using memkit::mt19937::State;

static State seeded(uint32_t seed) {
  State state{{seed}, 0};
  for (int i = 1; i < kWords; ++i) state.words[i] = 1812433253 * (state.words[i - 1] ^ state.words[i - 1] >> 30) + i;
  return state;
}

int main() {
  State state = seeded(7);
  std::mt19937 oracle(7);
  for (uint64_t count : {0, 1, 622, 623, 624, 625, 19937, 1024 * 624, 1025 * 624, 1025 * 624 + 1, 5'000'011}) {
    memkit::mt19937::discard(state, count);
    oracle.discard(count);
    uint32_t drawn[701];
    memkit::mt19937::generate(state, drawn, std::size(drawn));
    for (uint32_t number : drawn) CHECK(number == oracle());
  }

  // Too far to draw, but one jump must equal two.
  State whole = seeded(1), parts = seeded(1);
  memkit::mt19937::discard(whole, 70'000'000'000'123);
  memkit::mt19937::discard(parts, 69'999'000'000'000);
  memkit::mt19937::discard(parts, 1'000'000'123);
  CHECK(whole.words == parts.words && whole.unread == parts.unread);
}
