// Self-attention. A tile of queries meets all keys and then all values, so its scores stay in the cache.
#pragma once

#include "activations.h"
#include "packing.h"

// Calls use(row, first column, the sums) for the product of a tile's rows, `step` words apart, and panels.
template <typename Use>
SIMPLENN_INLINE void tile_times_panels(const uint32_t* rows, Index step, Index words, const uint32_t* panels,
                                       Index columns, Use use) {
  for_panels(columns, [&](Index first, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    Floats sums[kTileRows][kVectors] = {};
    const uint32_t* right = panels + first * words;
    for (Index word = 0; word < words; word++, right += kVectors * kLanes) {
      add_outer_product(sums, right, [&](int row) SIMPLENN_INLINED { return rows[row * step + word]; });
    }
    SIMPLENN_UNROLL
    for (int row = 0; row < kTileRows; row++) {
      SIMPLENN_UNROLL
      for (int v = 0; v < kVectors; v++) use(row, first + v * kLanes, sums[row][v]);
    }
  });
}

// Replaces `count` scores by 2^(factor (score - the largest)), and gives their sum. The rest of the last
// vector becomes zero.
inline float exponentiate(float* scores, Index count, float factor) {
  constexpr float kNothing = -3e38F;
  const Index padded = ceiling(count, kLanes) * kLanes;
  std::fill(scores + count, scores + padded, kNothing);
  Floats tops = repeated(kNothing);
  for (Index i = 0; i < padded; i += kLanes) {
    const Floats some = load(scores + i, kLanes);
    tops = some > tops ? some : tops;
  }
  const Floats top = over_lanes(tops, [](Floats a, Floats b) SIMPLENN_INLINED { return a > b ? a : b; });
  Floats sums = {};
  for (Index i = 0; i < padded; i += kLanes) {
    const Floats some = load(scores + i, kLanes);
    const Floats odds = some == kNothing ? Floats{} : power_of_two((some - top) * factor);
    store(scores + i, odds, kLanes);
    sums += odds;
  }
  return lane_sum(sums);
}

// `queries` and `y` point at one head's numbers for an image's first token.
inline void attend_with_head(const Attention& a, const float* queries, float* y) {
  const Index width = a.heads * a.size, words = a.size / kDepth;
  const Index even = ceiling(a.tokens, kDepth) * kDepth, padded = ceiling(a.tokens, kLanes) * kLanes;
  float* matrix = floats(Slot::kLines, even * a.size);
  const auto gather = [&](const float* from) {
    for (Index token = 0; token < a.tokens; token++) {
      for (Index i = 0; i < a.size; i += kLanes) {
        foresee(from + token * 3 * width + i, 3 * width * kTileRows);
        store(matrix + token * a.size + i, load(from + token * 3 * width + i, a.size - i), a.size - i);
      }
    }
    std::fill(matrix + a.tokens * a.size, matrix + even * a.size, 0.0F);
  };

  gather(queries + width);
  uint32_t* keys = scratch(Slot::kLeft, words * padded);
  for_panels(a.tokens, [&](Index first, auto vectors) {
    for (Index lane = 0; lane < vectors * kLanes; lane += kLanes) {
      pack_transposed(matrix, a.tokens, a.size, first + lane, vectors * kLanes, keys + first * words + lane);
    }
  });
  gather(queries + 2 * width);
  uint32_t* values = scratch(Slot::kRight, panel_words(even, a.size));
  pack_panels(matrix, even, a.size, values);

  const Index step = std::max(padded, a.size);
  uint32_t* rows = scratch(Slot::kSums, kTileRows * (step + padded));
  auto* scores = reinterpret_cast<float*>(rows + kTileRows * step);
  const auto factor = static_cast<float>(1.4426950408889634 / std::sqrt(static_cast<double>(a.size)));
  for (Index first = 0; first < a.tokens; first += kTileRows) {
    for (Index row = 0; row < kTileRows; row++) {
      const Index token = std::min(first + row, a.tokens - 1);
      for (Index i = 0; i < a.size; i += kLanes)
        foresee(queries + token * 3 * width + i, 3 * width * kTileRows);
      pack_in_order(Numbers{queries + token * 3 * width}, a.size, rows + row * step);
    }
    tile_times_panels(rows, step, words, keys, a.tokens,
                      [&](Index row, Index column, Floats sums)
                          SIMPLENN_INLINED { store(scores + row * padded + column, sums, kLanes); });
    std::array<float, kTileRows> shares = {};
    for (Index row = 0; row < kTileRows; row++) {
      shares[row] = 1 / exponentiate(scores + row * padded, a.tokens, factor);
      pack_in_order(Numbers{scores + row * padded}, even, rows + row * step);
    }
    tile_times_panels(rows, step, even / kDepth, values, a.size,
                      [&](Index row, Index column, Floats sums) SIMPLENN_INLINED {
                        if (first + row < a.tokens)
                          store(y + (first + row) * width + column, sums * shares[row], a.size - column);
                      });
  }
}

inline void attend(const Attention& a, const float* x, float* y) {
  const Index width = a.heads * a.size;
  for (Index image = 0; image < a.images; image++) {
    for (Index head = 0; head < a.heads; head++) {
      attend_with_head(a, x + image * a.tokens * 3 * width + head * a.size,
                       y + image * a.tokens * width + head * a.size);
    }
  }
}
