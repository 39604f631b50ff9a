// Sliding a packed kernel over packed images, which gives the outputs and also the input's gradient.
//
// A tile's rows are one pixel in several images, as far as there are enough of them. They then meet the
// margin with the same taps, which are skipped. On a 4x4 map that is almost a third of the work.
#pragma once

#include "packing.h"
#include "windows.h"

struct Sweep {
  Index images, rows, columns, channels;  // Of the result.
  Index top, left;                        // Where the first patch begins, with the margins.
  Index stride, pool;
  Index tap_rows, tap_columns;
  Index image_step, row_step, column_step;  // Between the pixels of the result.
  Outputs result;
};

struct Tile {
  const uint32_t* patches[kTileRows];
  Index places[kTileRows];                               // In the result.
  Index first_row, last_row, first_column, last_column;  // Among the corners of its patches.
};

// Takes the result's pixels a tile at a time. The last pixel fills the last tile.
class Tiles {
 public:
  Tiles(const Planes& planes, const Sweep& sweep) : planes_(planes), sweep_(sweep), plane_(planes.plane()) {}

  SIMPLENN_INLINE bool next(Tile& tile) {
    if (ended_) return false;
    const Index step = sweep_.stride * sweep_.pool;
    tile.first_row = sweep_.top + row_ * step;
    tile.first_column = tile.last_column = sweep_.left + column_ * step;
    for (int i = 0; i < kTileRows; i++) {
      const Index left = sweep_.left + column_ * step;
      tile.last_row = sweep_.top + row_ * step;
      tile.first_column = std::min(tile.first_column, left);
      tile.last_column = std::max(tile.last_column, left);
      tile.patches[i] =
          planes_.data + image_ * plane_ + tile.last_row * planes_.line() + left * planes_.words;
      tile.places[i] = image_ * sweep_.image_step + row_ * sweep_.row_step + column_ * sweep_.column_step;
      advance();
    }
    return true;
  }

 private:
  SIMPLENN_INLINE void advance() {
    if (image_ + 1 < sweep_.images) {
      image_++;
    } else if (column_ + 1 < sweep_.columns) {
      image_ = 0;
      column_++;
    } else if (row_ + 1 < sweep_.rows) {
      image_ = column_ = 0;
      row_++;
    } else {
      ended_ = true;
    }
  }

  const Planes planes_;
  const Sweep sweep_;
  const Index plane_;
  Index image_ = 0, row_ = 0, column_ = 0;
  bool ended_ = false;
};

// Adds the products of a tile's patches, moved `down` and `across`, with a panel.
template <int V>
SIMPLENN_INLINE void add_patches(Floats (&sums)[kTileRows][V], const Planes& planes, const Sweep& sweep,
                                 const Tile& tile, Index down, Index across, const uint32_t* panel) {
  const Index first_row = std::max<Index>(planes.top - tile.last_row - down, 0);
  const Index end_row = std::min(planes.top + planes.height - tile.first_row - down, sweep.tap_rows);
  const Index first_tap = std::max<Index>(planes.left - tile.last_column - across, 0);
  const Index end_tap = std::min(planes.left + planes.width - tile.first_column - across, sweep.tap_columns);
  const uint32_t* patches[kTileRows];
  SIMPLENN_UNROLL
  for (int i = 0; i < kTileRows; i++) patches[i] = tile.patches[i];
  for (Index row = first_row; row < end_row; row++) {
    const uint32_t* right = panel + (row * sweep.tap_columns + first_tap) * planes.words * V * kLanes;
    const Index begin = (down + row) * planes.line() + (across + first_tap) * planes.words;
    const Index end = begin + (end_tap - first_tap) * planes.words;
    for (Index j = begin; j < end; j++, right += V * kLanes) {
      add_outer_product(sums, right, [&](int i) { return patches[i][j]; });
    }
  }
}

// Calls visit(row, vector, its place in the result, its channel, its lanes in use).
template <int V, typename Visit>
SIMPLENN_INLINE void for_vectors(const Tile& tile, Index first, Index channels, Visit visit) {
  SIMPLENN_UNROLL
  for (int i = 0; i < kTileRows; i++) {
    SIMPLENN_UNROLL
    for (int v = 0; v < V; v++) {
      const Index channel = first + v * kLanes;
      visit(i, v, tile.places[i] + channel, channel, v + 1 < V ? kLanes : channels - channel);
    }
  }
}

template <int V>
__attribute__((noinline)) void sweep_panel(const Planes planes, const Sweep sweep, Index first,
                                           const uint32_t* panel) {
  const Outputs to = sweep.result;
  Tile tile;
  for (Tiles tiles(planes, sweep); tiles.next(tile);) {
    Floats sums[kTileRows][V] = {};
    add_patches(sums, planes, sweep, tile, 0, 0, panel);
    const auto for_sums = [&](auto put)
                              SIMPLENN_INLINED { for_vectors<V>(tile, first, sweep.channels, put); };
    if (takes_plain_sums(to)) {
      for_sums([&](int i, int v, Index place, Index /*channel*/, Index count)
                   SIMPLENN_INLINED { store(to.values + place, sums[i][v], count); });
    } else {
      for_sums([&](int i, int v, Index place, Index channel, Index count)
                   SIMPLENN_INLINED { put_sums(sums[i][v], to, place, channel, count); });
    }
  }
}

template <int V>
__attribute__((noinline)) void sweep_pooled_panel(const Planes planes, const Sweep sweep, Index first,
                                                  const uint32_t* panel) {
  const Outputs to = sweep.result;
  Tile tile;
  Window windows[kTileRows][V] = {};
  for (Tiles tiles(planes, sweep); tiles.next(tile);) {
    if (to.given) {
      for_vectors<V>(tile, first, sweep.channels,
                     [&](int i, int v, Index place, Index /*channel*/, Index count) {
                       windows[i][v] = Window::at(to, place, count);
                     });
    }
    int32_t entry = 0;
    for (Index across = 0; across < sweep.pool; across++) {
      for (Index down = 0; down < sweep.pool; down++) {
        Floats sums[kTileRows][V] = {};
        add_patches(sums, planes, sweep, tile, down * sweep.stride, across * sweep.stride, panel);
        SIMPLENN_UNROLL
        for (int k = 0; k < kTileRows * V; k++)
          windows[k / V][k % V].offer(sums[k / V][k % V], entry, to.given != nullptr);
        entry++;
      }
    }
    for_vectors<V>(tile, first, sweep.channels,
                   [&](int i, int v, Index place, Index channel, Index count)
                       SIMPLENN_INLINED { windows[i][v].put(to, place, channel, count); });
  }
}

inline void run_sweep(const Planes& planes, const Sweep& sweep, const uint32_t* kernel) {
  if (sweep.rows <= 0 || sweep.columns <= 0) return;
  const Index depth = sweep.tap_rows * sweep.tap_columns * planes.words;
  for_panels(sweep.channels, [&](Index first, auto vectors) {
    constexpr int V = decltype(vectors)::value;
    (sweep.pool == 1 ? sweep_panel<V> : sweep_pooled_panel<V>)(planes, sweep, first, kernel + first * depth);
  });
}
