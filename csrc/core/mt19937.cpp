// The generator is linear over GF(2). If x^n mod P is the sum of x^i over a set S, where P is its characteristic
// polynomial, then word n + j of its sequence is the XOR of the words i + j over S, and every i is below P's degree.
#include "core/mt19937.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <cstring>
#include <unordered_map>
#include <vector>

// The hot loops are plain XORs, and run twice as fast on wider registers.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define MEMKIT_WIDE __attribute__((target_clones("avx2", "default")))
#else
#define MEMKIT_WIDE
#endif

namespace memkit::mt19937 {
namespace {

constexpr int kMiddle = 397;
constexpr int kDegree = 19937;
constexpr uint32_t kMatrix = 0x9908b0df;
constexpr int kLimbs = kDegree / 64 + 1;
constexpr int kBlocksPerJump = kDegree / kWords + 1;
// Below this many blocks, making them one by one is faster than a jump.
constexpr uint64_t kShortestJump = 1024;
constexpr size_t kRememberedJumps = 256;

using Lanes = uint32_t __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int kLanes = sizeof(Lanes) / sizeof(uint32_t);

// Given one block at `words`, writes the next `blocks` blocks behind it.
MEMKIT_WIDE void extend(uint32_t* words, int blocks) {
  for (uint32_t* end = words + blocks * kWords; words != end; words += kLanes) {
    Lanes mixed = (*(Lanes*)words & 0x80000000) | (*(Lanes*)(words + 1) & 0x7fffffff);
    *(Lanes*)(words + kWords) = *(Lanes*)(words + kMiddle) ^ (mixed >> 1) ^ (-(mixed & 1) & kMatrix);
  }
}

template <class Words>
[[gnu::always_inline]] inline void temper_in_place(Words& y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680;
  y ^= y << 15 & 0xefc60000;
  y ^= y >> 18;
}

MEMKIT_WIDE void temper(const uint32_t* words, uint32_t* out, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Lanes y = *(const Lanes*)(words + i);
    temper_in_place(y);
    *(Lanes*)(out + i) = y;
  }
  for (; i < count; ++i) temper_in_place(out[i] = words[i]);
}

// The exponents of P below its degree, from the closed form in Matsumoto and Nishimura's paper.
const std::vector<int>& lower_terms() {
  static const std::vector<int> terms = [] {
    std::bitset<kDegree + 1> p = 1;
    for (int bit = 0; bit < 32; ++bit) {
      int lag = bit < 31 ? 1 : 0;
      p = (p << (kWords - lag)) ^ (p << (kMiddle - lag));
      p[0] = kMatrix >> bit & 1;
    }
    std::vector<int> found;
    for (int i = 0; i < kDegree; ++i)
      if (p[i]) found.push_back(i);
    return found;
  }();
  return terms;
}

using Polynomial = std::array<uint64_t, 2 * kLimbs + 1>;

void add_shifted(Polynomial& p, uint64_t limb, int shift) {
  p[shift / 64] ^= limb << shift % 64;
  if (shift % 64) p[shift / 64 + 1] ^= limb >> (64 - shift % 64);
}

// P's second term is more than a limb below its first, so a whole limb can be folded down at once.
void reduce(Polynomial& p) {
  const auto& terms = lower_terms();
  for (int i = 2 * kLimbs; i >= kLimbs - 1; --i) {
    int low = std::max(i * 64, kDegree);
    uint64_t excess = p[i] >> low % 64;
    if (!excess) continue;
    p[i] ^= excess << low % 64;
    for (int term : terms) add_shifted(p, excess, low - kDegree + term);
  }
}

uint64_t interleave_zeros(uint64_t x) {
  x = (x | x << 16) & 0x0000ffff0000ffff;
  x = (x | x << 8) & 0x00ff00ff00ff00ff;
  x = (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
  x = (x | x << 2) & 0x3333333333333333;
  return (x | x << 1) & 0x5555555555555555;
}

// The exponents of x^n mod P.
std::vector<uint16_t> power_of_x(uint64_t n) {
  Polynomial p{1};
  for (int bit = std::bit_width(n) - 1; bit >= 0; --bit) {
    Polynomial square{};
    int times_x = n >> bit & 1;
    for (int i = 0; i < kLimbs; ++i) {
      square[2 * i] = interleave_zeros(p[i] & 0xffffffff) << times_x;
      square[2 * i + 1] = interleave_zeros(p[i] >> 32) << times_x;
    }
    reduce(square);
    p = square;
  }
  std::vector<uint16_t> exponents;
  for (int i = 0; i < kDegree; ++i)
    if (p[i / 64] >> i % 64 & 1) exponents.push_back(i);
  return exponents;
}

// A model repeats a few sizes. One table a thread needs no lock, which keeps it safe across a fork.
const std::vector<uint16_t>& jump_exponents(uint64_t blocks) {
  thread_local std::unordered_map<uint64_t, std::vector<uint16_t>> known;
  if (auto found = known.find(blocks); found != known.end()) return found->second;
  if (known.size() == kRememberedJumps) known.clear();
  return known[blocks] = power_of_x(blocks * kWords);
}

MEMKIT_WIDE void sum_windows(const uint32_t* sequence, const std::vector<uint16_t>& offsets, uint32_t* out) {
  constexpr int kRegisters = 6;
  static_assert(kWords % (kRegisters * kLanes) == 0);
  for (int first = 0; first < kWords; first += kRegisters * kLanes) {
    Lanes sums[kRegisters] = {};
    for (int offset : offsets) {
#pragma GCC unroll 6
      for (int r = 0; r < kRegisters; ++r) sums[r] ^= ((const Lanes*)(sequence + first + offset))[r];
    }
    std::memcpy(out + first, sums, sizeof sums);
  }
}

void skip_blocks(std::array<uint32_t, kWords>& words, uint64_t blocks) {
  std::array<uint32_t, (kBlocksPerJump + 1) * kWords> sequence;
  auto make_blocks = [&](int count) {
    std::ranges::copy(words, sequence.begin());
    extend(sequence.data(), count);
  };
  if (blocks > kShortestJump) {
    // A jump leaves the low bits of the first word undefined. They feed nothing, so the last block is made for real.
    make_blocks(kBlocksPerJump);
    sum_windows(sequence.data(), jump_exponents(blocks - 1), words.data());
    blocks = 1;
  }
  while (blocks > 0) {
    int count = std::min<uint64_t>(blocks, kBlocksPerJump);
    make_blocks(count);
    std::copy_n(sequence.begin() + count * kWords, kWords, words.begin());
    blocks -= count;
  }
}

}  // namespace

void discard(State& state, uint64_t count) {
  uint64_t blocks = count > state.unread ? (count - state.unread + kWords - 1) / kWords : 0;
  if (blocks) skip_blocks(state.words, blocks);
  state.unread += blocks * kWords - count;
}

void generate(State& state, uint32_t* out, size_t count) {
  while (count > 0) {
    if (state.unread == 0) skip_blocks(state.words, 1), state.unread = kWords;
    const size_t taken = std::min<size_t>(count, state.unread);
    temper(state.words.data() + kWords - state.unread, out, taken);
    state.unread -= taken, out += taken, count -= taken;
  }
}

}  // namespace memkit::mt19937
