// The kernels in float32 for AVX2. avx512_vectors.h says what each function on vectors does.
#include <immintrin.h>

#include "kernels.h"

SIMPLENN_TARGET("avx2,fma")
namespace simplenn {
namespace {

constexpr Index kLanes = 8;
constexpr int kTileRows = 4;  // With three vectors a row, a tile's sums fill 12 of the 16 registers.

using Floats = float __attribute__((vector_size(32)));
using Words = int32_t __attribute__((vector_size(32)));

SIMPLENN_INLINE size_t clamped(Index count) { return std::clamp<Index>(count, 0, kLanes); }

SIMPLENN_INLINE __m256i first(Index count) {
  return (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(clamped(count)));
}

SIMPLENN_INLINE Floats load(const void* from, Index count) {
  const auto* numbers = static_cast<const float*>(from);
  return count >= kLanes ? _mm256_loadu_ps(numbers) : _mm256_maskload_ps(numbers, first(count));
}

SIMPLENN_INLINE void store(void* to, Floats values, Index count) {
  if (count >= kLanes) {
    _mm256_storeu_ps(static_cast<float*>(to), values);
  } else {
    std::memcpy(to, &values, sizeof(float) * clamped(count));  // A masked store is very slow on AMD's Zen.
  }
}

SIMPLENN_INLINE Words load_bytes(const int8_t* from, Index count) {
  int64_t bytes = 0;
  count >= kLanes ? std::memcpy(&bytes, from, kLanes) : std::memcpy(&bytes, from, clamped(count));
  return (Words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes));
}

SIMPLENN_INLINE void store_bytes(int8_t* to, Words values, Index count) {
  const auto all = (__m256i)values;
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  const int64_t bytes = _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
  count >= kLanes ? std::memcpy(to, &bytes, kLanes) : std::memcpy(to, &bytes, clamped(count));
}

SIMPLENN_INLINE Floats repeated(float number) { return _mm256_set1_ps(number); }

SIMPLENN_INLINE Words zipped(Words a, Words b, bool upper) {
  const __m256i low = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
  const __m256i high = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
  return (Words)(upper ? _mm256_permute2x128_si256(low, high, 0x31)
                       : _mm256_permute2x128_si256(low, high, 0x20));
}

SIMPLENN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// This is written in terms of all the above.
#include "float32.h"
}  // namespace

const Float32 kAvx2 = kFloat32;
}  // namespace simplenn
SIMPLENN_END_TARGET
