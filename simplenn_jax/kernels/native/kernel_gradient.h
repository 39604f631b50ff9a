// The gradient by the kernel. Its sum runs over pixels and images, so kDepth images share each word.
#pragma once

#include "packing.h"

// The places p in [0, count) with 0 <= p * stride + shift < limit, for any shift from `least` to `most`.
struct Span {
  Index first, end;

  Span(Index count, Index stride, Index least, Index most, Index limit)
      : first(ceiling(std::max<Index>(-most, 0), stride)),
        end(std::min(count, ceiling(std::max<Index>(limit - least, 0), stride))) {}
};

// A block of images, in groups of kDepth. x is (height, groups, width with margins, inputs), and one panel of
// dy is (rows, groups, columns, the panel's channels), before the pool.
struct Block {
  Index first, images, groups;
  uint32_t *x, *dy;
};

inline Index line_of(const Convolution& c) { return (c.width + 2 * c.padding) * c.inputs; }

inline void pack_inputs(const Convolution& c, const Block& block, const float* x) {
  const Index margin = c.padding * c.inputs, count = c.width * c.inputs, size = c.height * count;
  uint32_t* to = block.x;
  for (Index row = 0; row < c.height; row++) {
    for (Index image = 0; image < block.images; image += kDepth, to += line_of(c)) {
      const float* from = x + (block.first + image) * size + row * count;
      std::fill_n(to, margin, 0U);
      for (Index i = 0; i < count; i += kLanes) {
        Floats numbers[kDepth] = {};
        for (Index d = 0; d < kDepth; d++) {
          if (image + d < block.images) numbers[d] = load(from + d * size + i, count - i);
        }
        store(to + margin + i, (Floats)side_by_side(numbers), count - i);
      }
      std::fill_n(to + margin + count, margin, 0U);
    }
  }
  std::fill_n(to, kTileRows, 0U);  // A last tile reads beyond its rows.
}

template <int V>
void pack_cotangents(const Convolution c, const Block block, const float* dy, const int8_t* winners,
                     Index first) {
  const Index size = c.rows * c.columns * c.outputs, columns = c.columns * c.pool;
  for (Index group = 0; group < block.groups; group++) {
    const Index image = group * kDepth;
    for_unpooled(c, [&](Index row, Index column, Index offset, Index entry) {
      uint32_t* to = block.dy + ((row * block.groups + group) * columns + column) * V * kLanes;
      SIMPLENN_UNROLL
      for (int v = 0; v < V; v++) {
        const Index channel = first + v * kLanes;
        Floats numbers[kDepth] = {};
        for (Index d = 0; d < kDepth; d++) {
          if (image + d == block.images) break;
          const Unpooled pixel(dy, winners, (block.first + image + d) * size + offset, entry);
          numbers[d] = pixel.at(channel, v + 1 < V ? kLanes : c.outputs - channel);
        }
        store(to + v * kLanes, (Floats)side_by_side(numbers), kLanes);
      }
    });
  }
}

// A tile's rows are entries that follow one another in a row of the kernel, from `entry` on.
template <int V>
SIMPLENN_INLINE void add_correlations(Floats (&sums)[kTileRows][V], const Convolution& c, const Block& block,
                                      Index tap_row, Index entry, Index first_row, Index end_row) {
  const Index columns = c.columns * c.pool, step = c.stride * c.inputs;
  const Index first_tap = entry / c.inputs,
              last_tap = std::min((entry + kTileRows - 1) / c.inputs, c.size - 1);
  const Span down(c.rows * c.pool, c.stride, tap_row - c.padding, tap_row - c.padding, c.height);
  const Span across(columns, c.stride, first_tap - c.padding, last_tap - c.padding, c.width);
  for (Index row = std::max(down.first, first_row); row < std::min(down.end, end_row); row++) {
    const Index source = row * c.stride + tap_row - c.padding;
    for (Index group = 0; group < block.groups; group++) {
      const uint32_t* left =
          block.x + (source * block.groups + group) * line_of(c) + across.first * step + entry;
      const uint32_t* right = block.dy + ((row * block.groups + group) * columns + across.first) * V * kLanes;
      for (Index column = across.first; column < across.end; column++, left += step, right += V * kLanes) {
        add_outer_product(sums, right, [&](int i) { return left[i]; });
      }
    }
  }
}

template <int V>
__attribute__((noinline)) void correlate_panel(const Convolution c, const Block block, Index first,
                                               Index first_row, Index end_row, float* gradient) {
  const bool is_first = block.first == 0 && first_row == 0;
  const Index entries = c.size * c.inputs;
  for (Index tap_row = 0; tap_row < c.size; tap_row++) {
    for (Index entry = 0; entry < entries; entry += kTileRows) {
      Floats sums[kTileRows][V] = {};
      add_correlations(sums, c, block, tap_row, entry, first_row, end_row);
      SIMPLENN_UNROLL
      for (int i = 0; i < kTileRows; i++) {
        if (entry + i >= entries) break;
        SIMPLENN_UNROLL
        for (int v = 0; v < V; v++) {
          const Index channel = first + v * kLanes, count = v + 1 < V ? kLanes : c.outputs - channel;
          float* to = gradient + (tap_row * entries + entry + i) * c.outputs + channel;
          store(to, is_first ? sums[i][v] : sums[i][v] + load(to, count), count);
        }
      }
    }
  }
}

inline void direct_kernel_gradient(const Convolution& c, const float* x, const float* dy,
                                   const int8_t* winners, float* gradient) {
  constexpr Index kMostWords = 1 << 16;  // Of each operand, which every tile reads again.
  const Index x_words = c.height * line_of(c), dy_words = c.rows * c.columns * c.pool * c.pool * 3 * kLanes;
  const Index groups =
      std::clamp<Index>(kMostWords / std::max(x_words, dy_words), 1, ceiling(c.images, kDepth));
  const Index blocks = ceiling(c.images, groups * kDepth), each = kDepth * ceiling(c.images, blocks * kDepth);
  // A large image is taken in bands of rows.
  const Index rows = c.rows * c.pool,
              band = ceiling(rows, ceiling(std::max(x_words, dy_words), kMostWords / 2));
  Block block = {0, 0, 0, scratch(Slot::kLeft, groups * x_words + kTileRows),
                 scratch(Slot::kRight, groups * dy_words)};
  for (; block.first < c.images; block.first += each) {
    block.images = std::min(each, c.images - block.first);
    block.groups = ceiling(block.images, kDepth);
    pack_inputs(c, block, x);
    for_panels(c.outputs, [&](Index first, auto vectors) {
      constexpr int V = decltype(vectors)::value;
      pack_cotangents<V>(c, block, dy, winners, first);
      for (Index row = 0; row < rows; row += band)
        correlate_panel<V>(c, block, first, row, row + band, gradient);
    });
  }
}
