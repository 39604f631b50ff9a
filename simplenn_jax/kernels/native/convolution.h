// The choice of a method for each convolution. It depends on the shapes alone, so the bits repeat.
#pragma once

#include "attention.h"
#include "direct.h"
#include "sparse.h"
#include "winograd_gradient.h"

// The side of Winograd's tile of outputs, or 0 where the method does not pay.
inline int tile_side(const Convolution& c) {
  constexpr Index kLeastChannels = 8, kLeastTiles = 8;
  const bool is_covered = c.size == 3 && c.stride == 1 && c.pool <= 2 && c.padding <= 2;
  if (!is_covered || std::min(c.inputs, c.outputs) < kLeastChannels) return 0;
  const auto tiles = [&](Index side) {
    return c.images * ceiling(c.rows * c.pool, side) * ceiling(c.columns * c.pool, side);
  };
  if (tiles(4) >= kLeastTiles && kPoints<4> * tiles(4) < kPoints<2> * tiles(2)) return 4;
  return tiles(2) >= 2 * kLeastTiles ? 2 : 0;
}

// With none, the plain kernel stands in for the packed one.
inline Index packed_words(const Convolution& c, Purpose purpose) {
  const bool is_reversed = purpose == Purpose::kInputGradient;
  const Index inputs = is_reversed ? c.outputs : c.inputs, outputs = is_reversed ? c.inputs : c.outputs;
  if (const int side = tile_side(c)) {
    if (is_transformed_in_parts(inputs, outputs)) return 0;
    return (side == 2 ? transformed_words<2> : transformed_words<4>)(inputs, outputs);
  }
  if (purpose == Purpose::kOutputs && has_sparse_form(c)) return Filters(c).size;
  return panel_words(c.size * c.size * inputs, outputs);
}

inline void pack(const Convolution& c, Purpose purpose, const float* kernel, uint32_t* packed) {
  const bool is_reversed = purpose == Purpose::kInputGradient;
  if (const int side = tile_side(c)) {
    const Taps taps = {kernel, c.inputs, c.outputs};
    (side == 2 ? transform_kernel<2> : transform_kernel<4>)(is_reversed ? reversed(taps) : taps, packed);
  } else if (is_reversed) {
    pack_reversed(c, kernel, packed);
  } else if (purpose == Purpose::kOutputs && has_sparse_form(c)) {
    Filters(c).read(kernel, reinterpret_cast<float*>(packed));
  } else {
    pack_panels(kernel, c.size * c.size * c.inputs, c.outputs, packed);
  }
}

inline void outputs(const Convolution& c, const float* x, const uint32_t* packed, const Outputs& to) {
  if (const int side = tile_side(c)) {
    (side == 2 ? winograd_outputs<2> : winograd_outputs<4>)(c, x, packed, to);
  } else if (to.given && has_sparse_form(c)) {
    sparse_outputs(c, x, reinterpret_cast<const float*>(packed), to);
  } else {
    direct_outputs(c, x, packed, to);
  }
}

inline void input_gradient(const Convolution& c, const float* dy, const uint32_t* packed,
                           const int8_t* winners, float* dx) {
  if (const int side = tile_side(c)) {
    (side == 2 ? winograd_input_gradient<2> : winograd_input_gradient<4>)(c, dy, packed, winners, dx);
  } else {
    direct_input_gradient(c, dy, packed, winners, dx);
  }
}

inline void kernel_gradient(const Convolution& c, const float* x, const float* dy, const int8_t* winners,
                            float* dk, float* dbias) {
  if (dbias) bias_gradient(c, dy, winners, dbias);
  if (const int side = tile_side(c)) {
    (side == 2 ? winograd_kernel_gradient<2> : winograd_kernel_gradient<4>)(c, x, dy, winners, dk);
  } else if (has_sparse_form(c)) {
    sparse_kernel_gradient(c, x, dy, winners, dk);
  } else {
    direct_kernel_gradient(c, x, dy, winners, dk);
  }
}

constexpr Convolutions kConvolutions = {kDepth,         packed_words,    pack,   outputs,
                                        input_gradient, kernel_gradient, attend, spin};
