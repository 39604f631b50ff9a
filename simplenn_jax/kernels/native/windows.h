// Pooling windows, and how their winners are stored with the bias and the ReLU.
#pragma once

#include "tiles.h"

// The largest entry of a vector of pooling windows so far, or the one that is given.
struct Window {
  Floats value;
  Words winner;

  // Before any entry, for `count` windows from `place` on.
  static SIMPLENN_INLINE Window at(const Outputs& to, Index place, Index count) {
    return {Floats{}, to.given ? load_bytes(to.given + place, count) : Words{}};
  }

  SIMPLENN_INLINE void offer(Floats sum, int32_t entry, bool given) {
    if (given) {
      value = winner == entry ? sum : value;
    } else if (entry == 0) {
      value = sum;
      winner = Words{};
    } else {
      // The first of equal entries wins. A NaN becomes the maximum, so that it is never hidden.
      const Words wins = sum > value;
      winner = wins ? Words{} + entry : winner;
      value = (wins | (sum != sum)) ? sum : value;  // NOLINT(misc-redundant-expression)
    }
  }

  SIMPLENN_INLINE void put(const Outputs& to, Index place, Index channel, Index count) const {
    Floats y = to.bias ? value + load(to.bias + channel, count) : value;
    const Words last = to.rectifies ? (y <= 0 ? Words{} + kRectified : winner) : winner;
    if (to.rectifies || to.given) y = last == kRectified ? Floats{} : y;
    store(to.values + place, y, count);
    if (to.found) store_bytes(to.found + place, last, count);
  }
};

// For outputs without a pool.
SIMPLENN_INLINE void put_sums(Floats sums, const Outputs& to, Index place, Index channel, Index count) {
  Window window = Window::at(to, place, count);
  window.value = sums;
  window.put(to, place, channel, count);
}

SIMPLENN_INLINE bool takes_plain_sums(const Outputs& to) {
  return !to.bias && !to.given && !to.found && !to.rectifies;
}

// The sum of dy over all places that no ReLU has won.
inline void bias_gradient(const Convolution& c, const float* dy, const int8_t* winners, float* gradient) {
  constexpr Index kRun = 32;  // Rows, whose partial sums keep the rounding small.
  const Index size = c.images * c.rows * c.columns * c.outputs, run = kRun * c.outputs;
  std::fill_n(gradient, c.outputs, 0.0F);
  for (Index first = 0; first < size; first += run) {
    for (Index channel = 0; channel < c.outputs; channel += kLanes) {
      const Index count = c.outputs - channel, end = std::min(first + run, size);
      Floats sums = {};
      for (Index place = first + channel; place < end; place += c.outputs) {
        foresee(dy + place, run);
        const Floats change = load(dy + place, count);
        sums += winners ? (load_bytes(winners + place, count) == kRectified ? Floats{} : change) : change;
      }
      store(gradient + channel, load(gradient + channel, count) + sums, count);
    }
  }
}
