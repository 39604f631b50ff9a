// How the sparse kernels lay out images and kernels, so that each vector holds inputs of one patch.
#pragma once

#include "tiles.h"

// Some rows of pooling windows, which may go on from one image into the next, and the padded pixels under
// them. Those hold one slice of the channels at a time, and so stay in the innermost cache.
struct Band {
  Convolution c;
  Index slice;  // The channels of a pixel: one vector of them, or all of a first layer's few.
  Index line;   // The numbers in a row of pixels.
  Index most;   // Rows of windows.
  float* pixels;
  Index first = 0, end = 0;  // Its rows of windows, among those of all images.

  explicit Band(const Convolution& c)
      : c(c),
        slice(std::min(c.inputs, kLanes)),
        line((c.width + 2 * c.padding) * slice),
        most(std::max<Index>((slice < kLanes / 2 ? 256 : 64) / c.columns, 1)),
        pixels(floats(Slot::kLeft, most * (c.size + 1) * line + kLanes)) {}

  bool next() {
    first = end;
    end = std::min(first + most, c.images * c.rows);
    return first < end;
  }

  [[nodiscard]] Index windows() const { return (end - first) * c.columns; }
  [[nodiscard]] Index start() const { return first * c.columns * c.outputs; }  // In y.

  // Calls visit(row of windows, the lines that it adds, the lines up to its last).
  template <typename Visit>
  SIMPLENN_INLINE void for_rows(Visit visit) const {
    for (Index row = first, lines = 0; row < end; row++) {
      const Index added = row == first || row % c.rows == 0 ? c.size + 1 : 2;
      lines += added;
      visit(row, added, lines);
    }
  }

  // Calls visit(window, where its first patch begins in `pixels`).
  template <typename Visit>
  SIMPLENN_INLINE void for_windows(Visit visit) const {
    for_rows([&](Index row, Index /*added*/, Index lines) {
      for (Index column = 0; column < c.columns; column++) {
        visit((row - first) * c.columns + column, (lines - c.size - 1) * line + 2 * column * slice);
      }
    });
  }

  // Calls visit(a line after its margin, where it begins in x) for each line that is no margin itself.
  template <typename Visit>
  SIMPLENN_INLINE void for_lines(Visit visit) const {
    for_rows([&](Index row, Index added, Index lines) {
      const Index image = row / c.rows, after = 2 * (row % c.rows) + c.size + 1 - c.padding;
      for (Index back = added; back > 0; back--) {
        if (after - back < 0 || after - back >= c.height) continue;
        visit(pixels + (lines - back) * line + c.padding * slice,
              (image * c.height + after - back) * c.width * c.inputs);
      }
    });
  }

  void clear() const {
    Index used = 0;
    for_rows([&](Index /*row*/, Index /*added*/, Index lines) { used = lines; });
    std::fill_n(pixels, used * line + kLanes, 0.0F);  // A last vector reads beyond its patch.
  }

  // The slice from `channel` on. It leaves the margins as they are.
  void read(const float* x, Index channel) const {
    for_lines([&](float* to, Index place) {
      if (slice == c.inputs) {
        std::copy_n(x + place, c.width * slice, to);
        return;
      }
      for (Index column = 0; column < c.width; column++) {
        store(to + column * kLanes, load(x + place + column * c.inputs + channel, c.inputs - channel),
              kLanes);
      }
    });
  }
};

// The kernel as (slices, outputs, rows of taps, vectors, lanes): each output's filter, shaped like a patch.
struct Filters {
  Convolution c;
  Index vectors;  // In a row of taps.
  Index length;   // Of one slice of one filter.
  Index size;

  explicit Filters(const Convolution& c)
      : c(c),
        vectors(ceiling(c.size * std::min(c.inputs, kLanes), kLanes)),
        length(c.size * vectors * kLanes),
        size(ceiling(c.inputs, kLanes) * whole_outputs() * length) {}

  [[nodiscard]] Index whole_outputs() const { return ceiling(c.outputs, kLanes) * kLanes; }

  [[nodiscard]] Index of(Index channel, Index output) const {
    return (channel / kLanes * whole_outputs() + output) * length;
  }

  // Calls visit(the place of a vector of a filter, its first lane's place in the kernel, its lanes in use,
  // the outputs that are left) for each square of inputs and outputs.
  template <typename Visit>
  SIMPLENN_INLINE void for_squares(Visit visit) const {
    const bool is_narrow = c.inputs < kLanes;
    for (Index channel = 0; channel < c.inputs; channel += kLanes) {
      for (Index part = 0; part < c.size * vectors; part++) {
        const Index entry = is_narrow ? part % vectors * kLanes : part % vectors * c.inputs + channel;
        const Index lanes = is_narrow ? c.size * c.inputs - entry : c.inputs - channel;
        for (Index output = 0; output < c.outputs; output += kLanes) {
          const Index place = (part / vectors * c.size * c.inputs + entry) * c.outputs + output;
          visit(of(channel, output) + part * kLanes, place, lanes, c.outputs - output);
        }
      }
    }
  }

  void read(const float* kernel, float* filters) const {
    std::fill_n(filters, size, 0.0F);
    for_squares([&](Index to, Index place, Index lanes, Index outputs) {
      copy_transposed(kernel + place, c.outputs, lanes, filters + to, length, outputs);
    });
  }

  void write(const float* filters, float* kernel) const {
    for_squares([&](Index from, Index place, Index lanes, Index outputs) {
      copy_transposed(filters + from, length, outputs, kernel + place, c.outputs, lanes);
    });
  }
};
