// The convolutions that multiply in bfloat16 and sum in float32, for AVX512-BF16. A word is two numbers.
#include <immintrin.h>

#include "kernels.h"

SIMPLENN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,avx512bf16")
namespace simplenn {
namespace {
#include "avx512_vectors.h"

constexpr Index kDepth = 2;

SIMPLENN_INLINE Floats add_product(Floats sum, Words left, Words right) {
  return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
}

// Each word holds two numbers that follow one another.
SIMPLENN_INLINE Words in_order(const Floats (&numbers)[kDepth]) {
  return (Words)_mm512_cvtne2ps_pbh(numbers[1], numbers[0]);
}

// Each word holds the same lane of both vectors.
SIMPLENN_INLINE Words side_by_side(const Floats (&numbers)[kDepth]) {
  const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words halves = lanes | (lanes + 16) << 16;
  return (Words)_mm512_permutexvar_epi16((__m512i)halves, (__m512i)in_order(numbers));
}

// One vector of numbers becomes half a vector of words.
SIMPLENN_INLINE void store_in_order(uint32_t* to, Floats numbers) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(numbers));
}

#include "convolution.h"
}  // namespace

const Convolutions kBfloat16Convolutions = kConvolutions;
}  // namespace simplenn
SIMPLENN_END_TARGET
