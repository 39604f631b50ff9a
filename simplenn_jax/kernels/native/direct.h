// A convolution of any geometry with its pool, and the two gradients, by the textbook's products.
#pragma once

#include "kernel_gradient.h"
#include "sweep.h"

inline void direct_outputs(const Convolution& c, const float* x, const uint32_t* packed, const Outputs& to) {
  const Index margins = 2 * c.padding, line = c.width * c.inputs, size = c.rows * c.columns * c.outputs;
  Planes planes = {c.padding,          c.padding,         c.height,         c.width,
                   c.height + margins, c.width + margins, c.inputs / kDepth};
  const Index block = planes.allocate(c.images);
  for (Index first = 0; first < c.images; first += block) {
    const Index images = std::min(block, c.images - first);
    for (Index image = 0; image < images; image++) {
      for (Index row = 0; row < c.height; row++) {
        pack_in_order(Numbers{x + ((first + image) * c.height + row) * line}, line,
                      planes.pixel(image, row, 0));
      }
    }
    const Sweep sweep = {
        .images = images,
        .rows = c.rows,
        .columns = c.columns,
        .channels = c.outputs,
        .top = 0,
        .left = 0,
        .stride = c.stride,
        .pool = c.pool,
        .tap_rows = c.size,
        .tap_columns = c.size,
        .image_step = size,
        .row_step = c.columns * c.outputs,
        .column_step = c.outputs,
        .result = to.from(first * size),
    };
    run_sweep(planes, sweep, packed);
  }
}

// Along one axis, the input pixels whose place with the padding leaves the same remainder by the stride. They
// meet the same taps, so their gradient is a convolution of stride 1 with those taps in reverse.
struct Phase {
  Index taps, last_tap;
  Index first, count;  // Of its pixels.
  Index start;         // Of the first pixel's patch in the cotangent, after a margin of size - 1.

  Phase(const Convolution& c, Index remainder, Index length)
      : taps(ceiling(std::max<Index>(c.size - remainder, 0), c.stride)),
        last_tap(remainder + (taps - 1) * c.stride),
        first(((remainder - c.padding) % c.stride + c.stride) % c.stride),
        count(ceiling(std::max<Index>(length - first, 0), c.stride)),
        start((first + c.padding) / c.stride + c.size - taps) {}
};

// Calls visit(the phase down, the phase across, where their taps begin among the packed ones).
template <typename Visit>
SIMPLENN_INLINE void for_phases(const Convolution& c, Visit visit) {
  Index taps = 0;
  for (Index i = 0; i < c.stride; i++) {
    for (Index j = 0; j < c.stride; j++) {
      const Phase down(c, i, c.height), across(c, j, c.width);
      visit(down, across, taps);
      taps += down.taps * across.taps;
    }
  }
}

inline Index words_of_a_tap(const Convolution& c) { return panel_words(c.outputs, c.inputs); }

inline void pack_reversed(const Convolution& c, const float* kernel, uint32_t* to) {
  for_phases(c, [&](const Phase& down, const Phase& across, Index /*taps*/) {
    for_panels(c.inputs, [&](Index first, auto vectors) {
      const Index width = vectors * kLanes;
      for (Index row = down.last_tap; row >= 0; row -= c.stride) {
        for (Index column = across.last_tap; column >= 0;
             column -= c.stride, to += c.outputs / kDepth * width) {
          const float* matrix = kernel + (row * c.size + column) * c.inputs * c.outputs;
          for (Index lane = 0; lane < width; lane += kLanes) {
            pack_transposed(matrix, c.inputs, c.outputs, first + lane, width, to + lane);
          }
        }
      }
    });
  });
}

inline void direct_input_gradient(const Convolution& c, const float* dy, const uint32_t* packed,
                                  const int8_t* winners, float* dx) {
  const Index margin = c.size - 1, rows = c.rows * c.pool, columns = c.columns * c.pool;
  const auto reach = [&](Index length, Index pixels) {
    return margin + std::max((length - 1 + c.padding) / c.stride + 1, pixels);
  };
  Planes planes = {
      margin, margin, rows, columns, reach(c.height, rows), reach(c.width, columns), c.outputs / kDepth};
  const Index block = planes.allocate(c.images), line = c.width * c.inputs;
  for (Index first = 0; first < c.images; first += block) {
    const Index images = std::min(block, c.images - first);
    for (Index image = 0; image < images; image++) {
      uint32_t* origin = planes.pixel(image, 0, 0);
      const Index start = (first + image) * c.rows * c.columns * c.outputs;
      for_unpooled(c, [&](Index row, Index column, Index offset, Index entry) {
        uint32_t* to = origin + row * planes.line() + column * planes.words;
        pack_in_order(Unpooled(dy, winners, start + offset, entry), c.outputs, to);
      });
    }
    for_phases(c, [&](const Phase& down, const Phase& across, Index taps) {
      const Sweep sweep = {
          .images = images,
          .rows = down.count,
          .columns = across.count,
          .channels = c.inputs,
          .top = down.start,
          .left = across.start,
          .stride = 1,
          .pool = 1,
          .tap_rows = down.taps,
          .tap_columns = across.taps,
          .image_step = c.height * line,
          .row_step = c.stride * line,
          .column_step = c.stride * c.inputs,
          .result = {dx + (first * c.height + down.first) * line + across.first * c.inputs},
      };
      run_sweep(planes, sweep, packed + taps * words_of_a_tap(c));
    });
  }
}
