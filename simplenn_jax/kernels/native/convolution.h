// The choice of a method for each convolution. It depends on the shapes alone, so the bits repeat.
#pragma once

#include "attention.h"
#include "direct.h"
#include "sparse.h"
#include "winograd.h"

// The side of Winograd's tile of outputs, or 0 where the method does not pay for fewer than `least` tiles.
inline int tile_side(const Convolution& c, Index least) {
  constexpr Index kLeastChannels = 8;
  const bool is_covered = c.size == 3 && c.stride == 1 && c.pool <= 2 && c.padding <= 2;
  if (!is_covered || std::min(c.inputs, c.outputs) < kLeastChannels) return 0;
  const auto tiles = [&](Index side) {
    return c.images * ceiling(c.rows * c.pool, side) * ceiling(c.columns * c.pool, side);
  };
  if (tiles(4) >= least && kPoints<4> * tiles(4) < kPoints<2> * tiles(2)) return 4;
  return tiles(2) >= 2 * least ? 2 : 0;
}

constexpr Index kLeastTiles = 8;

// The same where the kernel is transformed, in each call. A large one leaves the cache, and needs more tiles.
inline int tile_side(const Convolution& c) {
  constexpr Index kWeightsForATile = 2048, kMostWeights = 1 << 17;
  const Index weights = c.inputs * c.outputs;
  return weights > kMostWeights ? 0 : tile_side(c, std::max(kLeastTiles, weights / kWeightsForATile));
}

inline void outputs(const Convolution& c, const float* x, const float* kernel, Winners winners, float* y) {
  if (const int side = tile_side(c)) {
    (side == 2 ? winograd_outputs<2> : winograd_outputs<4>)(c, x, kernel, winners, y);
  } else if (winners.given && has_sparse_form(c)) {
    sparse_outputs(c, x, kernel, winners.given, y);
  } else {
    direct_outputs(c, x, kernel, winners, y);
  }
}

inline void input_gradient(const Convolution& c, const float* dy, const float* kernel, const int8_t* winners,
                           float* dx) {
  if (const int side = tile_side(c)) {
    (side == 2 ? winograd_input_gradient<2> : winograd_input_gradient<4>)(c, dy, kernel, winners, dx);
  } else {
    direct_input_gradient(c, dy, kernel, winners, dx);
  }
}

inline void kernel_gradient(const Convolution& c, const float* x, const float* dy, const int8_t* winners,
                            float* dk) {
  if (const int side = tile_side(c, kLeastTiles)) {
    (side == 2 ? winograd_kernel_gradient<2> : winograd_kernel_gradient<4>)(c, x, dy, winners, dk);
  } else if (has_sparse_form(c)) {
    sparse_kernel_gradient(c, x, dy, winners, dk);
  } else {
    direct_kernel_gradient(c, x, dy, winners, dk);
  }
}

constexpr Convolutions kConvolutions = {kDepth, outputs, input_gradient, kernel_gradient, attend, spin};
