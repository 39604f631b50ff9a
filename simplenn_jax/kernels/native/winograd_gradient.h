// The kernel's gradient by Winograd's method.
#pragma once

#include "winograd.h"

// It sums over tiles, so kDepth of them share each word. An operand is (vectors of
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
