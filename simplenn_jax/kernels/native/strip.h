// Walking over the square tiles of images, with the padded pixels under one row of tiles at hand.
#pragma once

#include "packing.h"

// The inputs of a convolution; or the cotangents with any winners, which stand for those before the pool.
struct Images {
  const float* values;
  const int8_t* winners;
  Index height, width, channels;  // Before any pool.
  Index padding, pool;
};

// The tiles of M x M results, and a place among them.
template <int M>
struct Grid {
  Index images, rows, columns;
  Index image = 0, row = 0, column = 0;

  Grid(Index images, Index height, Index width)
      : images(images), rows(ceiling(height, M)), columns(ceiling(width, M)) {}

  [[nodiscard]] Index size() const { return images * rows * columns; }

  SIMPLENN_INLINE void advance() {
    if (++column < columns) return;
    column = 0;
    if (++row < rows) return;
    row = 0;
    image++;
  }
};

// The Side x Side pixels under each tile in turn, for `count` channels from `first` on.
template <int M, int Side>
class Strip {
 public:
  Strip(const Images& from, const Grid<M>& grid, Index first, Index count)
      : from_(from),
        grid_(grid),
        first_(first),
        count_(count),
        step_(ceiling(count, kLanes) * kLanes),
        width_(grid.columns * M + Side - M) {
    const Index line = width_ * step_ + kLanes;
    float* all = floats(Slot::kLines, Side * line);
    std::fill_n(all, Side * line, 0.0F);
    for (int i = 0; i < Side; i++) lines_[i] = all + i * line;
  }

  // Calls visit(get, channel) for each vector of channels, with get(row, column) for the next tile's pixels.
  template <typename Visit>
  SIMPLENN_INLINE void take(Visit visit) {
    if (grid_.column == 0 || !is_filled_) fill();
    const Index step = step_;
    const float* lines[Side];
    SIMPLENN_UNROLL
    for (int i = 0; i < Side; i++) lines[i] = lines_[i] + grid_.column * M * step;
    for (Index channel = 0; channel < step; channel += kLanes) {
      visit([&](int i, int j) SIMPLENN_INLINED { return load(lines[i] + j * step + channel, kLanes); },
            channel);
    }
    grid_.advance();
  }

 private:
  __attribute__((noinline)) void fill() {
    const int kept = is_filled_ && grid_.row > 0 ? Side - M : 0;
    for (int i = 0; i < kept; i++) std::swap(lines_[i], lines_[i + M]);
    for (int i = kept; i < Side; i++) fill_line(lines_[i], grid_.row * M + i - from_.padding);
    is_filled_ = true;
  }

  SIMPLENN_INLINE void fill_line(float* line, Index row) const {
    const Images from = from_;
    const Index step = step_, count = count_, pixels = std::min(from.width, width_ - from.padding);
    float* to = line + from.padding * step;
    if (row < 0 || row >= from.height) {
      std::fill_n(to, pixels * step, 0.0F);
    } else if (from.winners) {
      const Index shift = from.pool - 1;  // The pool is 1 or 2.
      const Index length = (from.width >> shift) * from.channels;
      const Index start = ((grid_.image * from.height + row) >> shift) * length + first_;
      for (Index column = 0; column < pixels; column++, to += step) {
        const Unpooled pixel(from.values, from.winners, start + (column >> shift) * from.channels,
                             (column & shift) * 2 + (row & shift));
        copy(pixel, count, to, (M >> shift) * length);
      }
    } else {
      const float* start =
          from.values + (grid_.image * from.height + row) * from.width * from.channels + first_;
      for (Index column = 0; column < pixels; column++, to += step) {
        copy(Numbers{start + column * from.channels}, count, to, M * from.width * from.channels);
      }
    }
  }

  // The next row of tiles reads so many numbers `ahead`.
  template <typename Source>
  static SIMPLENN_INLINE void copy(const Source& source, Index count, float* to, Index ahead) {
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      foresee(source.values + i, ahead);
      store(to + i, source.at(i, kLanes), kLanes);
    }
    if (i < count) store(to + i, source.at(i, count - i), kLanes);
  }

  const Images from_;
  Grid<M> grid_;
  const Index first_, count_, step_, width_;
  float* lines_[Side];
  bool is_filled_ = false;
};
