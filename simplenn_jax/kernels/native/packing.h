// Bringing images, cotangents and kernels into the words and the order that the tiles read.
#pragma once

#include "tiles.h"

// Numbers that follow one another.
struct Numbers {
  const float* values;

  [[nodiscard]] SIMPLENN_INLINE Floats at(Index place, Index count) const {
    return load(values + place, count);
  }
};

// The cotangent of one pixel before its pool: that of its window in each channel that it won, and else zero.
struct Unpooled {
  const float* values;
  const int8_t* winners;
  int32_t entry;

  SIMPLENN_INLINE Unpooled(const float* dy, const int8_t* all, Index offset, Index entry)
      : values(dy + offset), winners(all ? all + offset : nullptr), entry(static_cast<int32_t>(entry)) {}

  [[nodiscard]] SIMPLENN_INLINE Floats at(Index place, Index count) const {
    const Floats numbers = load(values + place, count);
    return winners ? (load_bytes(winners + place, count) == entry ? numbers : Floats{}) : numbers;
  }
};

// Calls visit(row, column, the offset of its window in one image's y, its entry) for each pixel before the
// pool.
template <typename Visit>
SIMPLENN_INLINE void for_unpooled(const Convolution& c, Visit visit) {
  for (Index row = 0; row < c.rows; row++) {
    for (Index i = 0; i < c.pool; i++) {
      for (Index column = 0; column < c.columns; column++) {
        for (Index j = 0; j < c.pool; j++) {
          visit(row * c.pool + i, column * c.pool + j, (row * c.columns + column) * c.outputs,
                j * c.pool + i);
        }
      }
    }
  }
}

template <typename Source>
SIMPLENN_INLINE Words words_at(const Source& source, Index place, Index count) {
  Floats numbers[kDepth];
  for (Index d = 0; d < kDepth; d++) numbers[d] = source.at(place + d * kLanes, count - d * kLanes);
  return in_order(numbers);
}

template <typename Source>
SIMPLENN_INLINE void pack_in_order(const Source& source, Index count, uint32_t* to) {
  constexpr Index kStep = kDepth * kLanes;
  Index i = 0;
  for (; i + kStep <= count; i += kStep) store(to + i / kDepth, (Floats)words_at(source, i, kStep), kLanes);
  if (i < count) store(to + i / kDepth, (Floats)words_at(source, i, count - i), (count - i) / kDepth);
}

// Stores the `part`-th numbers of a vector of words. Earlier parts wait there in float32 for the last.
SIMPLENN_INLINE void store_beside(uint32_t* to, Floats numbers, Index part) {
  if constexpr (kDepth == 2) {
    if (part == 1) {
      Floats both[kDepth] = {load(to, kLanes)};
      both[kDepth - 1] = numbers;
      numbers = (Floats)side_by_side(both);
    }
  }
  store(to, numbers, kLanes);
}

// Images as words, within margins of zeros.
struct Planes {
  Index top, left;      // The margins before the pixels.
  Index height, width;  // Of the pixels.
  Index rows, columns;  // With the margins.
  Index words;          // Of a pixel.
  uint32_t* data = nullptr;

  [[nodiscard]] Index line() const { return columns * words; }

  // An odd number of cache lines keeps the images of a tile in different sets of the cache.
  [[nodiscard]] Index plane() const { return (ceiling(rows * line(), 16) | 1) * 16; }

  [[nodiscard]] uint32_t* pixel(Index image, Index row, Index column) const {
    return data + image * plane() + (top + row) * line() + (left + column) * words;
  }

  // Takes the memory for a block of up to `images`, which stays in the core's cache, and gives its size.
  Index allocate(Index images) {
    constexpr Index kMostWords = Index{1} << 17;
    Index block = Index{2} * kTileRows;
    while (block > 1 && block * plane() > kMostWords) block /= 2;
    block = std::min(block, images);
    data = scratch(Slot::kLeft, block * plane() + kLanes);
    for (Index image = 0; image < block; image++) clear_margins(image);
    return block;
  }

  void clear_margins(Index image) const {
    uint32_t* start = data + image * plane();
    for (Index row = 0; row < height; row++) {
      std::fill(start, pixel(image, row, 0), 0U);
      start = pixel(image, row, width);
    }
    std::fill(start, data + image * plane() + rows * line(), 0U);
  }
};

inline Index panel_words(Index depth, Index channels) {
  return depth / kDepth * ceiling(channels, kLanes) * kLanes;
}

// A matrix (depth, channels) as panels (depth / kDepth, the panel's channels). Channel k's starts at k words
// a row.
inline void pack_panels(const float* matrix, Index depth, Index channels, uint32_t* packed) {
  // A large matrix comes from memory, so it is read in order, a few rows at a time.
  constexpr Index kRows = 8;
  for (Index top = 0; top < depth; top += kRows) {
    for_panels(channels, [&](Index first, auto vectors) {
      uint32_t* to = packed + (first * depth + top * vectors * kLanes) / kDepth;
      for (Index row = top; row < std::min(top + kRows, depth); row += kDepth) {
        for (Index k = first; k < first + vectors * kLanes; k += kLanes, to += kLanes) {
          Floats numbers[kDepth];
          for (Index d = 0; d < kDepth; d++) {
            foresee(matrix + (row + d) * channels + k, kRows * channels);
            numbers[d] = load(matrix + (row + d) * channels + k, channels - k);
          }
          store(to, (Floats)side_by_side(numbers), kLanes);
        }
      }
    });
  }
}

// The rows of a matrix (rows, columns) from `first` on become the lanes of a panel with `stride` words a row.
inline void pack_transposed(const float* matrix, Index rows, Index columns, Index first, Index stride,
                            uint32_t* to) {
  for (Index k = 0; k < columns; k += kDepth * kLanes) {
    Words square[kLanes];
    SIMPLENN_UNROLL
    for (Index i = 0; i < kLanes; i++) {
      const Numbers row = {matrix + std::min(first + i, rows - 1) * columns};
      square[i] = words_at(row, k, columns - k);
    }
    transpose(square);
    SIMPLENN_UNROLL
    for (Index i = 0; i < kLanes; i++) {
      if (k + i * kDepth < columns) store(to + (k / kDepth + i) * stride, (Floats)square[i], kLanes);
    }
  }
}
