// Sums along long vectors. They read each number once, so the memory's speed is their limit.
#pragma once

#include "tiles.h"

constexpr Index kAhead = 16 * kLanes;

// Calls visit(the first row, how many there are as a type) for a few rows at a time.
template <typename Visit>
SIMPLENN_INLINE void for_few_rows(Index rows, Visit visit) {
  Index row = 0;
  for (; row + 5 <= rows; row += 5) visit(row, std::integral_constant<int, 5>());
  for (; row + 2 <= rows; row += 2) visit(row, std::integral_constant<int, 2>());
  if (row < rows) visit(row, std::integral_constant<int, 1>());
}

// Adds the products of R rows with v. They have `length` numbers, and lie `step` apart.
template <int R>
SIMPLENN_INLINE void add_dots(const float* rows, Index step, Index length, const float* v,
                              double (&dots)[R]) {
  constexpr Index kRun = 64 * kLanes;  // Partial sums keep the rounding small.
  for (Index first = 0; first < length; first += kRun) {
    Floats sums[R] = {};
    const auto add = [&](Index i, Index count) SIMPLENN_INLINED {
      const Floats right = load(v + i, count);
      SIMPLENN_UNROLL
      for (int row = 0; row < R; row++) {
        foresee(rows + row * step + i, kAhead);
        sums[row] = multiply_add(load(rows + row * step + i, count), right, sums[row]);
      }
    };
    const Index end = std::min(first + kRun, length);
    Index i = first;
    for (; i + kLanes <= end; i += kLanes) add(i, kLanes);
    if (i < end) add(i, end - i);
    SIMPLENN_UNROLL
    for (int row = 0; row < R; row++) dots[row] += lane_sum(sums[row]);
  }
}

inline double dot(const float* a, const float* b, Index length) {
  double dots[1] = {};
  add_dots(a, 0, length, b, dots);
  return dots[0];
}

inline void times_vectors(const Stack& s, const float* v, float* y) {
  for (Index matrix = 0; matrix < s.matrices; matrix++) {
    for_few_rows(s.rows, [&]<int R>(Index first, std::integral_constant<int, R>) {
      const Index row = matrix * s.rows + first;
      double dots[R] = {};
      add_dots(s.numbers + (first * s.matrices + matrix) * s.length, s.matrices * s.length, s.length,
               v + matrix * s.length, dots);
      for (int i = 0; i < R; i++) y[row + i] = static_cast<float>(dots[i]);
    });
  }
}

// It follows `times_vectors`, so it starts with the last matrix, which is the likeliest to be in a cache.
inline void combined_rows(const Stack& s, const float* u, float* y) {
  for (Index matrix = s.matrices - 1; matrix >= 0; matrix--) {
    float* to = y + matrix * s.length;
    for_few_rows(s.rows, [&]<int R>(Index first, std::integral_constant<int, R>) {
      const Index length = s.length, step = s.matrices * length, row = matrix * s.rows + first;
      const float* rows = s.numbers + first * step + matrix * length;
      Floats factors[R];
      SIMPLENN_UNROLL
      for (int k = 0; k < R; k++) factors[k] = repeated(u[row + k]);
      const auto add = [&](Index i, Index count) SIMPLENN_INLINED {
        Floats sum = first == 0 ? Floats{} : load(to + i, count);
        SIMPLENN_UNROLL
        for (int k = 0; k < R; k++) {
          foresee(rows + k * step + i, kAhead);
          sum = multiply_add(load(rows + k * step + i, count), factors[k], sum);
        }
        store(to + i, sum, count);
      };
      Index i = 0;
      for (; i + kLanes <= length; i += kLanes) add(i, kLanes);
      if (i < length) add(i, length - i);
    });
  }
}
