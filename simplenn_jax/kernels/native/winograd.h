// A convolution with 3x3 filters and stride 1, by Winograd's method, with its pool and its input's gradient.
//
// A tile of M x M outputs has (M + 2)^2 points. At each point there is one matrix product over the channels.
#pragma once

#include "windows.h"
#include "winograd_taps.h"

// Where the tiles' outputs go.
struct Results {
  Outputs outputs;
  Index rows, columns, channels, pool;
};

// Pools and stores one vector of channels of a tile's outputs.
template <int M>
SIMPLENN_INLINE void store_tile(const Floats (&y)[M][M], const Results& results, const Grid<M>& grid,
                                Index channel, Index count) {
  const Outputs& to = results.outputs;
  // Calls put(row, column, place) for each of Side x Side results that is inside the image.
  const auto for_places = [&]<int Side>(std::integral_constant<int, Side>, auto put) SIMPLENN_INLINED {
    SIMPLENN_UNROLL
    for (int k = 0; k < Side * Side; k++) {
      const Index row = grid.row * Side + k / Side, column = grid.column * Side + k % Side;
      if (row >= results.rows || column >= results.columns) continue;
      const Index place =
          ((grid.image * results.rows + row) * results.columns + column) * results.channels + channel;
      foresee(to.values + place, Side * results.columns * results.channels);
      put(k / Side, k % Side, place);
    }
  };
  if (results.pool == 2) {
    for_places(std::integral_constant<int, M / 2>(), [&](int i, int j, Index place) SIMPLENN_INLINED {
      Window window = Window::at(to, place, count);
      SIMPLENN_UNROLL
      for (int entry = 0; entry < 4; entry++) {
        window.offer(y[2 * i + entry % 2][2 * j + entry / 2], entry, to.given != nullptr);
      }
      window.put(to, place, channel, count);
    });
  } else if (takes_plain_sums(to)) {
    for_places(std::integral_constant<int, M>(),
               [&](int i, int j, Index place) SIMPLENN_INLINED { store(to.values + place, y[i][j], count); });
  } else {
    for_places(std::integral_constant<int, M>(), [&](int i, int j, Index place) SIMPLENN_INLINED {
      put_sums(y[i][j], to, place, channel, count);
    });
  }
}

// Transformed inputs, as (tiles, points, words).
struct Points {
  uint32_t* words;
  Index tile, point;  // The words from one to the next.
  Index depth, tiles;
};

// The products are (tiles, vectors, points + 1). They are added to those that are there, if it `adds`.
template <int M, int V>
__attribute__((noinline)) void multiply_points(const Points x, const uint32_t* panel, Floats* products,
                                               bool adds) {
  for (Index point = 0; point < kPoints<M>; point++, panel += (x.depth + 1) * V * kLanes) {
    for (Index first = 0; first < x.tiles; first += kTileRows) {
      const uint32_t* rows[kTileRows];
      Floats sums[kTileRows][V] = {};
      SIMPLENN_UNROLL
      for (int i = 0; i < kTileRows; i++) {
        rows[i] = x.words + (first + i) * x.tile + point * x.point;
        SIMPLENN_UNROLL
        for (int v = 0; v < V; v++) {
          if (adds) sums[i][v] = products[((first + i) * V + v) * (kPoints<M> + 1) + point];
        }
      }
      for (Index j = 0; j < x.depth; j++) {
        if (first == 0) {
          SIMPLENN_UNROLL
          for (int v = 0; v < V; v++) __builtin_prefetch(panel + ((j + 24) * V + v) * kLanes);
        }
        add_outer_product(sums, panel + j * V * kLanes, [&](int i) SIMPLENN_INLINED { return rows[i][j]; });
      }
      SIMPLENN_UNROLL
      for (int i = 0; i < kTileRows; i++) {
        SIMPLENN_UNROLL
        for (int v = 0; v < V; v++) products[((first + i) * V + v) * (kPoints<M> + 1) + point] = sums[i][v];
      }
    }
  }
}

template <int M>
__attribute__((noinline)) void store_products(const Floats* products, Index tiles, Index first, Index vectors,
                                              Grid<M> grid, const Results to) {
  for (Index tile = 0; tile < tiles; tile++, grid.advance()) {
    for (Index channel = first; channel < first + vectors * kLanes; channel += kLanes) {
      Floats y[M][M];
      transform<ToOutputs, M + 2>([&](int i, int j) SIMPLENN_INLINED { return products[i * (M + 2) + j]; },
                                  [&](int i, int j, Floats value) SIMPLENN_INLINED { y[i][j] = value; });
      store_tile(y, to, grid, channel, to.channels - channel);
      products += kPoints<M> + 1;
    }
  }
}

template <int M>
__attribute__((noinline)) void transform_inputs(Strip<M, M + 2>& strip, const Points x) {
  for (Index tile = 0; tile < x.tiles; tile++) {
    strip.take([&](auto get, Index channel) SIMPLENN_INLINED {
      uint32_t* to = x.words + tile * x.tile + channel / kDepth;
      transform<FromPixels, M + 2>(get, [&](int i, int j, Floats value) SIMPLENN_INLINED {
        store_in_order(to + (i * (M + 2) + j) * x.point, value);
      });
    });
  }
}

// A transformed kernel is four times as large. One that would leave the caches is never made whole.
inline bool is_transformed_in_parts(Index inputs, Index outputs) {
  constexpr Index kLeastChannels = 256;
  return inputs * outputs >= kLeastChannels * kLeastChannels;
}

// Like multiply_points, for the panel from output `first` on, which it transforms a few inputs at a time.
template <int M, int V>
void multiply_in_parts(const Points x, const Taps kernel, bool is_reversed, Index first, Floats* products) {
  constexpr Index kPart = 128;
  uint32_t* panel = scratch(Slot::kRight, transformed_words<M>(kPart * kDepth, V * kLanes));
  for (Index done = 0; done < x.depth; done += kPart) {
    const Index input = done * kDepth;
    transform_panel<M>(is_reversed ? reversed(kernel.part(first, V * kLanes, input, kPart * kDepth))
                                   : kernel.part(input, kPart * kDepth, first, V * kLanes),
                       panel);
    const Points part = {x.words + done, x.tile, x.point, std::min(kPart, x.depth - done), x.tiles};
    multiply_points<M, V>(part, panel, products, done > 0);
  }
}

// A few tiles stay in the innermost cache. But a large kernel is read from afar, and must serve more.
template <int M>
Index tiles_at_once(Index tiles, Index inputs, Index outputs) {
  constexpr Index kCachedWords = 1 << 17, kMost = 64;
  if (!is_transformed_in_parts(inputs, outputs))
    return kPoints<M> * inputs / kDepth * outputs > kCachedWords ? 32 : 8;
  return ceiling(tiles, kTileRows * ceiling(tiles, kMost)) * kTileRows;
}

// `packed` is the plain kernel if that is transformed in parts.
template <int M>
void convolve_tiles(Index images, const Images& from, const uint32_t* packed, bool is_reversed,
                    const Results& to) {
  const Index depth = from.channels / kDepth, point = ceiling(from.channels, kLanes) * kLanes / kDepth;
  Grid<M> grid(images, to.rows * to.pool, to.columns * to.pool);
  const Index block = tiles_at_once<M>(grid.size(), from.channels, to.channels);
  const auto* plain = reinterpret_cast<const float*>(packed);
  const Taps kernel =
      is_reversed ? Taps{plain, to.channels, from.channels} : Taps{plain, from.channels, to.channels};
  Points x = {nullptr, kPoints<M> * point + 16, point, depth, 0};
  x.words = scratch(Slot::kLeft, block * x.tile);
  std::fill_n(x.words, block * x.tile, 0U);  // A last block's products run over rows that hold no tile.
  auto* products = reinterpret_cast<Floats*>(scratch(Slot::kSums, block * 3 * (kPoints<M> + 1) * kLanes));
  Strip<M, M + 2> strip(from, grid, 0, from.channels);
  for (Index left = grid.size(); left > 0; left -= block) {
    x.tiles = std::min(block, left);
    transform_inputs(strip, x);
    for_panels(to.channels, [&](Index first, auto vectors) {
      constexpr int V = decltype(vectors)::value;
      if (is_transformed_in_parts(from.channels, to.channels)) {
        multiply_in_parts<M, V>(x, kernel, is_reversed, first, products);
      } else {
        multiply_points<M, V>(x, packed + transformed_words<M>(from.channels, first), products, false);
      }
      store_products(products, x.tiles, first, vectors, grid, to);
    });
    for (Index tile = 0; tile < x.tiles; tile++) grid.advance();
  }
}

inline Images inputs_of(const Convolution& c, const float* x) {
  return {x, nullptr, c.height, c.width, c.inputs, c.padding, 1};
}

inline Images cotangents_of(const Convolution& c, const float* dy, const int8_t* winners, Index padding) {
  return {dy, winners, c.rows * c.pool, c.columns * c.pool, c.outputs, padding, c.pool};
}

template <int M>
void winograd_outputs(const Convolution& c, const float* x, const uint32_t* packed, const Outputs& to) {
  convolve_tiles<M>(c.images, inputs_of(c, x), packed, false, {to, c.rows, c.columns, c.outputs, c.pool});
}

template <int M>
void winograd_input_gradient(const Convolution& c, const float* dy, const uint32_t* packed,
                             const int8_t* winners, float* dx) {
  convolve_tiles<M>(c.images, cotangents_of(c, dy, winners, 2 - c.padding), packed, true,
                    {{dx}, c.height, c.width, c.inputs, 1});
}
