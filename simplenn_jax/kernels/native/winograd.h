// A convolution with 3x3 filters and stride 1, by Winograd's method, with its pool and the two gradients.
//
// A tile of M x M outputs has (M + 2)^2 points. At each point there is one matrix product over the channels.
#pragma once

#include "strip.h"
#include "transforms.h"
#include "windows.h"

template <int M>
constexpr Index kPoints = Index{M + 2} * (M + 2);

template <int M>
Index transformed_words(Index inputs, Index outputs) {
  return kPoints<M> * (inputs / kDepth + 1) * ceiling(outputs, kLanes) * kLanes;
}

// A kernel (3, 3, inputs, outputs) as panels (points, inputs / kDepth, the panel's channels).
template <int M>
void transform_kernel(const float* kernel, Index inputs, Index outputs, uint32_t* packed) {
  const Index depth = inputs / kDepth;
  for_panels(outputs, [&](Index first, Index vectors) {
    // A further row keeps the points in different sets of the cache.
    const Index width = vectors * kLanes, point = (depth + 1) * width;
    for (Index input = 0; input < inputs; input++) {
      for (Index lane = 0; lane < width; lane += kLanes) {
        const float* from = kernel + input * outputs + first + lane;
        uint32_t* to = packed + first * kPoints<M> * (depth + 1) + input / kDepth * width + lane;
        transform<FromTaps<M>, 3>(
            [&](int i, int j) SIMPLENN_INLINED {
              foresee(from + (3 * i + j) * inputs * outputs, 4 * outputs);
              return load(from + (3 * i + j) * inputs * outputs, outputs - first - lane);
            },
            [&](int i, int j, Floats value)
                SIMPLENN_INLINED { store_beside(to + (i * (M + 2) + j) * point, value, input % kDepth); });
      }
    }
  });
}

// The kernel of the input's gradient: its taps in reverse, and its inputs and outputs exchanged.
inline const float* reversed_kernel(const float* kernel, Index inputs, Index outputs) {
  float* reversed = floats(Slot::kLeft, 9 * inputs * outputs);
  for (Index tap = 0; tap < 9; tap++) {
    for (Index input = 0; input < inputs; input += kLanes) {
      for (Index output = 0; output < outputs; output += kLanes) {
        for (Index i = 0; i < kLanes; i++)
          foresee(kernel + (tap * inputs + input) * outputs + output, (kLanes + i) * outputs);
        copy_transposed(kernel + (tap * inputs + input) * outputs + output, outputs, inputs - input,
                        reversed + ((8 - tap) * outputs + output) * inputs + input, inputs, outputs - output);
      }
    }
  }
  return reversed;
}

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

template <int M, int V>
__attribute__((noinline)) void multiply_points(const Points x, const uint32_t* panel, Floats* products) {
  for (Index point = 0; point < kPoints<M>; point++, panel += (x.depth + 1) * V * kLanes) {
    for (Index first = 0; first < x.tiles; first += kTileRows) {
      const uint32_t* rows[kTileRows];
      SIMPLENN_UNROLL
      for (int i = 0; i < kTileRows; i++) rows[i] = x.words + (first + i) * x.tile + point * x.point;
      Floats sums[kTileRows][V] = {};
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

template <int M>
void convolve_tiles(Index images, const Images& from, const uint32_t* packed, const Results& to) {
  constexpr Index kCachedWords = 1 << 17;
  const Index depth = from.channels / kDepth, point = ceiling(from.channels, kLanes) * kLanes / kDepth;
  // A few tiles stay in the innermost cache. But a large kernel is read from afar, and must serve more.
  const Index block = kPoints<M> * depth * to.channels > kCachedWords ? 32 : 8;
  Points x = {nullptr, kPoints<M> * point + 16, point, depth, 0};
  x.words = scratch(Slot::kLeft, block * x.tile);
  std::fill_n(x.words, block * x.tile, 0U);  // A last block's products run over rows that hold no tile.
  auto* products = reinterpret_cast<Floats*>(scratch(Slot::kSums, block * 3 * (kPoints<M> + 1) * kLanes));
  Grid<M> grid(images, to.rows * to.pool, to.columns * to.pool);
  Strip<M, M + 2> strip(from, grid, 0, from.channels);
  for (Index left = grid.size(); left > 0; left -= block) {
    x.tiles = std::min(block, left);
    transform_inputs(strip, x);
    for_panels(to.channels, [&](Index first, auto vectors) {
      multiply_points<M, decltype(vectors)::value>(x, packed + first * kPoints<M> * (depth + 1), products);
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
  convolve_tiles<M>(c.images, inputs_of(c, x), packed, {to, c.rows, c.columns, c.outputs, c.pool});
}

template <int M>
void winograd_input_gradient(const Convolution& c, const float* dy, const uint32_t* packed,
                             const int8_t* winners, float* dx) {
  convolve_tiles<M>(c.images, cotangents_of(c, dy, winners, 2 - c.padding), packed,
                    {{dx}, c.height, c.width, c.inputs, 1});
}

// The kernel's gradient sums over tiles, so kDepth of them share each word. An operand is (vectors of
// channels, points, groups of tiles, lanes).
struct Operand {
  uint32_t* words;
  Index point, vector;  // The words from one to the next.
};

template <typename Map, int M, int Side>
__attribute__((noinline)) void transform_block(Strip<M, Side>& strip, Index tiles, Index vectors,
                                               const Operand to) {
  for (Index tile = 0; tile < tiles; tile++) {
    strip.take([&](auto get, Index channel) SIMPLENN_INLINED {
      uint32_t* first = to.words + channel / kLanes * to.vector + tile / kDepth * kLanes;
      transform<Map, Side>(get, [&](int i, int j, Floats value) SIMPLENN_INLINED {
        store_beside(first + (i * (M + 2) + j) * to.point, value, tile % kDepth);
      });
    });
  }
  for (Index point = 0; tiles % kDepth != 0 && point < vectors * kPoints<M>; point++) {
    store_beside(to.words + point * to.point + tiles / kDepth * kLanes, Floats{}, 1);
  }
}

template <int M, int V>
__attribute__((noinline)) void correlate_points(const Operand x, const Operand dy, Index groups, Index input,
                                                Floats* products) {
  const uint32_t* left = x.words + input / kLanes * x.vector + input % kLanes;
  for (Index point = 0; point < kPoints<M>; point++) {
    const uint32_t *words = left + point * x.point, *right = dy.words + point * dy.point;
    Floats sums[kTileRows][V] = {};
    for (Index group = 0; group < groups; group++, words += kLanes, right += kLanes) {
      add_outer_product(sums, right, [&](int i) SIMPLENN_INLINED { return words[i]; }, dy.vector);
    }
    SIMPLENN_UNROLL
    for (int i = 0; i < kTileRows; i++) {
      SIMPLENN_UNROLL
      for (int v = 0; v < V; v++) products[(i * V + v) * (kPoints<M> + 1) + point] = sums[i][v];
    }
  }
}

// For kTileRows inputs from `input` on, and a panel of outputs.
template <int M>
__attribute__((noinline)) void add_taps(const Floats* products, const Convolution c, Index input, Index first,
                                        Index vectors, bool is_first, float* gradient) {
  for (const Index end = std::min(input + kTileRows, c.inputs); input < end; input++) {
    for (Index output = first; output < first + vectors * kLanes; output += kLanes) {
      const Index count = c.outputs - output;
      transform<ToTaps, M + 2>([&](int i, int j) SIMPLENN_INLINED { return products[i * (M + 2) + j]; },
                               [&](int i, int j, Floats value) SIMPLENN_INLINED {
                                 float* to = gradient + ((3 * i + j) * c.inputs + input) * c.outputs + output;
                                 foresee(to, kTileRows * c.outputs);
                                 store(to, is_first ? value : value + load(to, count), count);
                               });
      products += kPoints<M> + 1;
    }
  }
}

template <int M>
void winograd_kernel_gradient(const Convolution& c, const float* x, const float* dy, const int8_t* winners,
                              float* gradient) {
  constexpr Index kMostGroups = M == 2 ? 64 : 48;
  Grid<M> grid(c.images, c.rows * c.pool, c.columns * c.pool);
  const Index size = grid.size(), groups = ceiling(size, kDepth * ceiling(size, kDepth * kMostGroups));
  // An odd number of vectors keeps the points in different sets of the cache.
  const Index point = (groups | 1) * kLanes, vector = kPoints<M> * point, vectors = ceiling(c.inputs, kLanes);
  const Operand inputs = {scratch(Slot::kLeft, vectors * vector), point, vector};
  const Operand cotangents = {scratch(Slot::kRight, 3 * vector), point, vector};
  auto* products = reinterpret_cast<Floats*>(scratch(Slot::kSums, kTileRows * 3 * (kPoints<M> + 1) * kLanes));
  for (Index done = 0; done < size; done += groups * kDepth) {
    const Index tiles = std::min(groups * kDepth, size - done);
    Strip<M, M + 2> pixels(inputs_of(c, x), grid, 0, c.inputs);
    transform_block<FromPixels>(pixels, tiles, vectors, inputs);
    for_panels(c.outputs, [&](Index first, auto width) {
      constexpr int V = decltype(width)::value;
      Strip<M, M> outputs(cotangents_of(c, dy, winners, 0), grid, first,
                          std::min(V * kLanes, c.outputs - first));
      transform_block<FromOutputs>(outputs, tiles, V, cotangents);
      for (Index input = 0; input < c.inputs; input += kTileRows) {
        correlate_points<M, V>(inputs, cotangents, ceiling(tiles, kDepth), input, products);
        add_taps<M>(products, c, input, first, V, done == 0, gradient);
      }
    });
    for (Index tile = 0; tile < tiles; tile++) grid.advance();
  }
}
