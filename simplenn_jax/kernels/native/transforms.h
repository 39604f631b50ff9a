// The linear maps of Winograd's F(M x M, 3x3), after Lavin and Gray (2016), on vectors of channels.
//
// Along one axis, M outputs are A'((G taps) * (B' pixels)), with M + 2 products in place of 3 M.
#pragma once

#include "tiles.h"

template <int N>
struct Line {
  Floats at[N];
};

// The large tile interpolates at 0, infinity, and plus and minus these two. That halves the rounding of the
// usual 1 and 2.
constexpr float kNear = 2.0F / 3, kFar = 1.5F;
constexpr float kNear2 = kNear * kNear, kFar2 = kFar * kFar;
constexpr float kNearShare = 1 / (2 * kNear2 * (kNear2 - kFar2)),
                kFarShare = 1 / (2 * kFar2 * (kFar2 - kNear2));

// B'
struct FromPixels {
  static SIMPLENN_INLINE Line<4> map(const Line<4>& line) {
    const auto& [a, b, c, d] = line.at;
    return {a - c, b + c, c - b, b - d};
  }

  static SIMPLENN_INLINE Line<6> map(const Line<6>& line) {
    const auto& [a, b, c, d, e, f] = line.at;
    const Floats near_even = e - kFar2 * c, near_odd = d - kFar2 * b;
    const Floats far_even = e - kNear2 * c, far_odd = d - kNear2 * b;
    return {a + near_even - kNear2 * c, near_even + kNear * near_odd, near_even - kNear * near_odd,
            far_even + kFar * far_odd,  far_even - kFar * far_odd,    f + b - (kNear2 + kFar2) * d};
  }
};

// G
template <int M>
struct FromTaps {
  static SIMPLENN_INLINE Line<M + 2> map(const Line<3>& line) {
    const auto& [a, b, c] = line.at;
    if constexpr (M == 2) {
      return {a, (a + c + b) * 0.5F, (a + c - b) * 0.5F, c};
    } else {
      const Floats near = kNearShare * a + kNearShare * kNear2 * c,
                   far = kFarShare * a + kFarShare * kFar2 * c;
      return {a,
              near + kNearShare * kNear * b,
              near - kNearShare * kNear * b,
              far + kFarShare * kFar * b,
              far - kFarShare * kFar * b,
              c};
    }
  }
};

// G'
struct ToTaps {
  static SIMPLENN_INLINE Line<3> map(const Line<4>& line) {
    const auto& [a, b, c, d] = line.at;
    return {a + (b + c) * 0.5F, (b - c) * 0.5F, d + (b + c) * 0.5F};
  }

  static SIMPLENN_INLINE Line<3> map(const Line<6>& line) {
    const auto& [a, b, c, d, e, f] = line.at;
    return {a + kNearShare * (b + c) + kFarShare * (d + e),
            kNearShare * kNear * (b - c) + kFarShare * kFar * (d - e),
            f + kNearShare * kNear2 * (b + c) + kFarShare * kFar2 * (d + e)};
  }
};

// A'
struct ToOutputs {
  static SIMPLENN_INLINE Line<2> map(const Line<4>& line) {
    const auto& [a, b, c, d] = line.at;
    return {a + b + c, b - c - d};
  }

  static SIMPLENN_INLINE Line<4> map(const Line<6>& line) {
    const auto& [a, b, c, d, e, f] = line.at;
    const Floats near_sum = b + c, near_gap = b - c, far_sum = d + e, far_gap = d - e;
    return {a + near_sum + far_sum, kNear * near_gap + kFar * far_gap, kNear2 * near_sum + kFar2 * far_sum,
            f + kNear2 * kNear * near_gap + kFar2 * kFar * far_gap};
  }
};

// A
struct FromOutputs {
  static SIMPLENN_INLINE Line<4> map(const Line<2>& line) {
    const auto& [a, b] = line.at;
    return {a, a + b, a - b, -b};
  }

  static SIMPLENN_INLINE Line<6> map(const Line<4>& line) {
    const auto& [a, b, c, d] = line.at;
    const Floats near_even = a + kNear2 * c, near_odd = b + kNear2 * d;
    const Floats far_even = a + kFar2 * c, far_odd = b + kFar2 * d;
    return {a,
            near_even + kNear * near_odd,
            near_even - kNear * near_odd,
            far_even + kFar * far_odd,
            far_even - kFar * far_odd,
            d};
  }
};

// Applies a map down and across the square of get(row, column), and calls put(row, column, value) for each
// result.
template <typename Map, int N, typename Get, typename Put>
SIMPLENN_INLINE void transform(Get get, Put put) {
  using Mapped = decltype(Map::map(Line<N>()));
  constexpr int kSide = sizeof(Mapped) / sizeof(Floats);
  Mapped columns[N];
  SIMPLENN_UNROLL
  for (int j = 0; j < N; j++) {
    Line<N> column;
    SIMPLENN_UNROLL
    for (int i = 0; i < N; i++) column.at[i] = get(i, j);
    columns[j] = Map::map(column);
  }
  SIMPLENN_UNROLL
  for (int i = 0; i < kSide; i++) {
    Line<N> row;
    SIMPLENN_UNROLL
    for (int j = 0; j < N; j++) row.at[j] = columns[j].at[i];
    const Mapped mapped = Map::map(row);
    SIMPLENN_UNROLL
    for (int j = 0; j < kSide; j++) put(i, j, mapped.at[j]);
  }
}
