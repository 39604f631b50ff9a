// A max-pool by itself, whose windows may overlap and reach into a padding that never wins.
#pragma once

#include "windows.h"

// Calls visit(the place of a vector of windows, its lanes in use, for_entries) for each. That in turn calls
// back with the place in x and the number of each entry that is inside the image, in order.
template <typename Visit>
SIMPLENN_INLINE void for_pool_windows(const Pooling p, Visit visit) {
  Index place = 0;
  for (Index line = 0; line < p.images * p.rows; line++) {
    const Index image = line / p.rows, top = line % p.rows * p.stride - p.padding;
    for (Index column = 0; column < p.columns; column++, place += p.channels) {
      const Index left = column * p.stride - p.padding;
      const Index corner = ((image * p.height + top) * p.width + left) * p.channels;
      for (Index channel = 0; channel < p.channels; channel += kLanes) {
        visit(place + channel, p.channels - channel, [&](auto entry) SIMPLENN_INLINED {
          for (Index j = std::max<Index>(-left, 0); j < std::min(p.size, p.width - left); j++) {
            for (Index i = std::max<Index>(-top, 0); i < std::min(p.size, p.height - top); i++) {
              entry(corner + (i * p.width + j) * p.channels + channel, static_cast<int32_t>(j * p.size + i));
            }
          }
        });
      }
    }
  }
}

inline void pool(const Pooling& p, const float* x, const Outputs& given) {
  const Outputs to = given;
  const Index ahead = p.stride * p.width * p.channels;
  for_pool_windows(p, [&](Index place, Index count, auto for_entries) SIMPLENN_INLINED {
    Window window = Window::at(to, place, count);
    bool is_first = true;
    for_entries([&](Index from, int32_t entry) SIMPLENN_INLINED {
      foresee(x + from, ahead);
      if (is_first && !to.given) {
        window = {load(x + from, count), Words{} + entry};
      } else {
        window.offer(load(x + from, count), entry, to.given != nullptr);
      }
      is_first = false;
    });
    window.put(to, place, 0, count);
  });
}

inline void unpool(const Pooling& p, const float* dy, const int8_t* winners, float* dx) {
  Pooling one = p;  // An image at a time stays in the cache.
  one.images = 1;
  const Index size = p.height * p.width * p.channels, windows = p.rows * p.columns * p.channels;
  for (Index image = 0; image < p.images; image++, dx += size, dy += windows, winners += windows) {
    std::fill_n(dx, size, 0.0F);
    for_pool_windows(one, [&](Index place, Index count, auto for_entries) SIMPLENN_INLINED {
      const Floats change = load(dy + place, count);
      const Words winner = load_bytes(winners + place, count);
      for_entries([&](Index to, int32_t entry) SIMPLENN_INLINED {
        store(dx + to, load(dx + to, count) + (winner == entry ? change : Floats{}), count);
      });
    });
  }
}
