// The vectors of AVX-512. A count may be any number: lanes from it on are zero, or are left alone.
#pragma once

constexpr Index kLanes = 16;
constexpr int kTileRows = 8;  // With three vectors a row, a tile's sums fill 24 of the 32 registers.

using Floats = float __attribute__((vector_size(64)));
using Words = int32_t __attribute__((vector_size(64)));

SIMPLENN_INLINE __mmask16 first(Index count) { return (1U << std::clamp<Index>(count, 0, kLanes)) - 1; }

SIMPLENN_INLINE Floats load(const void* from, Index count) {
  return _mm512_maskz_loadu_ps(first(count), from);
}

SIMPLENN_INLINE void store(void* to, Floats values, Index count) {
  _mm512_mask_storeu_ps(to, first(count), values);
}

SIMPLENN_INLINE Words load_bytes(const int8_t* from, Index count) {
  return (Words)_mm512_maskz_cvtepi8_epi32(first(count), _mm_maskz_loadu_epi8(first(count), from));
}

SIMPLENN_INLINE void store_bytes(int8_t* to, Words values, Index count) {
  _mm512_mask_cvtepi32_storeu_epi8(to, first(count), (__m512i)values);
}

SIMPLENN_INLINE Floats repeated(float number) { return _mm512_set1_ps(number); }

// The lanes of a and b in turn, from their lower or upper halves.
SIMPLENN_INLINE Words zipped(Words a, Words b, bool upper) {
  const Words order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + (upper ? 8 : 0)), (__m512i)b);
}

SIMPLENN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
