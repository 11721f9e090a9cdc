#include "torch/lazy/vector_draws.h"

// The logarithm and sine must be torch's own, with the multiply-adds that GCC fuses in them.
#if defined(__x86_64__) && !defined(__clang__) && __has_include(<ATen/native/cpu/avx_mathfun.h>)
#include <immintrin.h>

#include <numbers>

#pragma GCC push_options
#pragma GCC target("avx2,fma")
#define CPU_CAPABILITY_AVX2
#include <ATen/native/cpu/avx_mathfun.h>
#undef CPU_CAPABILITY_AVX2

namespace memkit::lazy {
namespace {

constexpr int64_t kBatch = 2048;  // Small enough to stay in the first-level cache.

__m256 unit_interval(const uint32_t* words) {
  __m256i low_bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words)) & _mm256_set1_epi32((1 << 24) - 1);
  return _mm256_cvtepi32_ps(low_bits) * 0x1p-24f;
}

// Box-Muller: the first half of each group gives the radii, and the second the angles.
[[gnu::flatten]] void to_normal(const uint32_t* words, float* out, int64_t count, float mean, float deviation) {
  const __m256 shift = _mm256_set1_ps(mean), scale = _mm256_set1_ps(deviation);
  for (int64_t i = 0; i < count; i += 16) {
    __m256 radius = _mm256_sqrt_ps(log256_ps(1.0f - unit_interval(words + i)) * -2.0f), sine, cosine;
    sincos256_ps(unit_interval(words + i + 8) * static_cast<float>(2 * std::numbers::pi), &sine, &cosine);
    _mm256_storeu_ps(out + i, _mm256_fmadd_ps(radius * cosine, scale, shift));
    _mm256_storeu_ps(out + i + 8, _mm256_fmadd_ps(radius * sine, scale, shift));
  }
}

void to_uniform(const uint32_t* words, float* out, int64_t count, float low, float high) {
  const __m256 shift = _mm256_set1_ps(low), scale = _mm256_set1_ps(high - low);
  for (int64_t i = 0; i < count; i += 8)
    _mm256_storeu_ps(out + i, _mm256_fmadd_ps(unit_interval(words + i), scale, shift));
}

template <class T>
void draw_as(Distribution distribution, mt19937::State& state, T* out, int64_t count) {
  const float first = distribution.first_parameter, second = distribution.second_parameter;
  const T low = first, high = second;
  uint32_t words[kBatch];
  float numbers[kBatch];
  for (int64_t done = 0; done < count; done += kBatch) {
    const int64_t size = std::min(kBatch, count - done);
    mt19937::generate(state, words, size);
    (distribution.normal ? to_normal : to_uniform)(words, numbers, size, first, second);
    // A loop of a known length is one that the compiler turns into vector code.
    for (int64_t group = 0; group < size; group += 16) {
      for (int i = 0; i < 16; ++i) {
        const T value = numbers[group + i];
        // The upper bound of a uniform distribution is open, but rounding can reach it.
        out[done + group + i] = !distribution.normal && value == high ? low : value;
      }
    }
  }
}

}  // namespace
}  // namespace memkit::lazy
#pragma GCC pop_options

namespace memkit::lazy {

bool can_draw_with_vectors(c10::ScalarType dtype) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         (dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf);
}

void draw_with_vectors(Distribution distribution, mt19937::State& state, c10::ScalarType dtype, void* out,
                       int64_t count) {
  if (dtype == c10::kFloat) draw_as(distribution, state, static_cast<float*>(out), count);
  if (dtype == c10::kBFloat16) draw_as(distribution, state, static_cast<c10::BFloat16*>(out), count);
  if (dtype == c10::kHalf) draw_as(distribution, state, static_cast<c10::Half*>(out), count);
}

}  // namespace memkit::lazy

#else

bool memkit::lazy::can_draw_with_vectors(c10::ScalarType) { return false; }
void memkit::lazy::draw_with_vectors(Distribution, mt19937::State&, c10::ScalarType, void*, int64_t) { std::abort(); }

#endif
