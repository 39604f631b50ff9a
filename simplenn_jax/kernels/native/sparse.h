// The outputs for given winners, and the kernel's gradient, of a convolution with a 2x2 max-pool.
//
// They visit only the winners, which is a quarter of the arithmetic. Each output has a winner of its own, so
// vectors run along a patch, and every product takes one load. They multiply in float32.
#pragma once

#include "bands.h"
#include "windows.h"

inline bool has_sparse_form(const Convolution& c) {
  constexpr Index kLongestLine = 1 << 16;  // Places within a band are 32-bit numbers.
  return c.stride == 1 && c.pool == 2 && (c.size == 3 || c.size == 5) &&
         c.width + 2 * c.padding <= kLongestLine;
}

// For each window of a band and each output, where the winner's patch begins, and perhaps the cotangent.
// Both are (vectors of outputs, windows, lanes).
struct Picks {
  Index room;  // For windows.
  int32_t* places;
  float* values;

  explicit Picks(const Band& band) : room(ceiling(band.most * band.c.columns, kLanes) * kLanes) {
    const Index size = room * ceiling(band.c.outputs, kLanes) * kLanes;
    uint32_t* both = scratch(Slot::kSums, 2 * size);
    places = reinterpret_cast<int32_t*>(both);
    values = reinterpret_cast<float*>(both + size);
  }

  [[nodiscard]] Index at(Index output) const { return output / kLanes * room * kLanes + output % kLanes; }

  void read(const Band& band, const int8_t* winners, const float* dy) const {
    const Index outputs = band.c.outputs;
    const auto line = static_cast<int32_t>(band.line), slice = static_cast<int32_t>(band.slice);
    band.for_windows([&](Index window, Index corner) {
      for (Index output = 0; output < outputs; output += kLanes) {
        const Index from = band.start() + window * outputs + output, to = at(output) + window * kLanes;
        const Words winner = load_bytes(winners + from, outputs - output);
        const Words place = static_cast<int32_t>(corner) + (winner & 1) * line + (winner >> 1 & 1) * slice;
        store(places + to, (Floats)place, kLanes);
        if (dy)
          store(values + to, winner == kRectified ? Floats{} : load(dy + from, outputs - output), kLanes);
      }
    });
  }
};

// The part of a patch whose sums fit the registers: all its rows of taps or one, for a few outputs at once.
template <int Size, int V>
struct Part {
  static constexpr int kSums = 3 * kTileRows + 1;
  static constexpr int kVectors = V;
  static constexpr int kRows = Size * V <= kSums ? Size : 1;
  static constexpr int kOutputs = std::min<int>(std::bit_floor(unsigned{kSums / (kRows * V)}), 4);
  static constexpr int kLength = kRows * V;  // In vectors.

  // Of a vector, from the start of the patch.
  static SIMPLENN_INLINE Index place(int i, Index line) { return i / V * line + i % V * kLanes; }
};

// Calls visit(the Part of these filters).
template <int V = 1, typename Visit>
SIMPLENN_INLINE void with_part(const Filters& filters, Visit visit) {
  if constexpr (V < 5) {
    if (filters.vectors > V) return with_part<V + 1>(filters, visit);
  }
  if constexpr (V <= 3) {
    if (filters.c.size == 3) return visit(Part<3, V>());
  }
  visit(Part<5, V>());
}

template <typename P>
__attribute__((noinline)) void add_winning_patches(const float* pixels, Index line, Index windows,
                                                   const int32_t* places, const float* dy, float* filter,
                                                   Index length) {
  Floats sums[P::kOutputs][P::kLength] = {};
  for (Index pick = 0; pick < windows * kLanes; pick += kLanes) {
    SIMPLENN_UNROLL
    for (int k = 0; k < P::kOutputs; k++) {
      const float* patch = pixels + places[pick + k];
      const Floats factor = repeated(dy[pick + k]);
      SIMPLENN_UNROLL
      for (int i = 0; i < P::kLength; i++) {
        sums[k][i] = multiply_add(load(patch + P::place(i, line), kLanes), factor, sums[k][i]);
      }
    }
  }
  SIMPLENN_UNROLL
  for (int k = 0; k < P::kOutputs; k++) {
    SIMPLENN_UNROLL
    for (int i = 0; i < P::kLength; i++) {
      float* to = filter + k * length + i * kLanes;
      store(to, load(to, kLanes) + sums[k][i], kLanes);
    }
  }
}

// Calls visit(the Part, the pixels and the filter's place from a row of taps on, the output) for each part of
// each filter, or of every few if `Jointly`. It brings each slice of x into the band in turn.
template <bool Jointly, typename Visit>
SIMPLENN_INLINE void for_filters(const Band& band, const Filters& filters, const float* x, Visit visit) {
  band.clear();
  for (Index channel = 0; channel < band.c.inputs; channel += kLanes) {
    band.read(x, channel);
    with_part(filters, [&]<typename P>(P part) {
      for (Index output = 0; output < band.c.outputs; output += Jointly ? P::kOutputs : 1) {
        for (Index row = 0; row < band.c.size; row += P::kRows) {
          const Index filter = filters.of(channel, output) + row * P::kVectors * kLanes;
          visit(part, band.pixels + row * band.line, filter, output);
        }
      }
    });
  }
}

inline void sparse_kernel_gradient(const Convolution& c, const float* x, const float* dy,
                                   const int8_t* winners, float* gradient) {
  Band band(c);
  const Picks picks(band);
  const Filters filters(c);
  float* sums = floats(Slot::kRight, filters.size);
  std::fill_n(sums, filters.size, 0.0F);
  while (band.next()) {
    picks.read(band, winners, dy);
    for_filters<true>(band, filters, x, [&]<typename P>(P, const float* pixels, Index filter, Index output) {
      const Index first = picks.at(output);
      add_winning_patches<P>(pixels, band.line, band.windows(), picks.places + first, picks.values + first,
                             sums + filter, filters.length);
    });
  }
  filters.write(sums, gradient);
}

// Lane i is the sum over the lanes of term(First + i * Step), for kLanes / Step terms.
template <Index First = 0, Index Step = 1, typename Term>
SIMPLENN_INLINE Floats lane_sums(Term term) {
  if constexpr (Step == kLanes) {
    return term(First);
  } else {
    const auto even = (Words)lane_sums<First, 2 * Step>(term);
    const auto odd = (Words)lane_sums<First + Step, 2 * Step>(term);
    return (Floats)zipped(even, odd, false) + (Floats)zipped(even, odd, true);
  }
}

// Adds one output's products to `y`, which has a number for each window.
template <typename P>
__attribute__((noinline, flatten)) void add_winning_products(const float* pixels, Index line, Index windows,
                                                             const int32_t* places, const float* filter,
                                                             float* y) {
  Floats weights[P::kLength];
  SIMPLENN_UNROLL
  for (int i = 0; i < P::kLength; i++) {
    weights[i] = load(filter + i * kLanes, kLanes);
  }
  for (Index first = 0; first < windows; first += kLanes, places += kLanes * kLanes) {
    const Floats sums = lane_sums([&](Index window) {
      const float* patch = pixels + places[window * kLanes];
      Floats sum = {};
      SIMPLENN_UNROLL
      for (int i = 0; i < P::kLength; i++) {
        sum = multiply_add(load(patch + P::place(i, line), kLanes), weights[i], sum);
      }
      return sum;
    });
    store(y + first, load(y + first, kLanes) + sums, kLanes);
  }
}

inline void sparse_outputs(const Convolution& c, const float* x, const float* packed, const Outputs& to) {
  Band band(c);
  const Picks picks(band);
  const Filters filters(c);
  const Index size = picks.room * filters.whole_outputs();
  float* turned = picks.values;        // y, as (outputs, windows).
  std::fill_n(picks.places, size, 0);  // A last vector of windows reads beyond the band's.
  while (band.next()) {
    picks.read(band, to.given, nullptr);
    std::fill_n(turned, size, 0.0F);
    for_filters<false>(band, filters, x, [&]<typename P>(P, const float* pixels, Index filter, Index output) {
      add_winning_products<P>(pixels, band.line, band.windows(), picks.places + picks.at(output),
                              packed + filter, turned + output * picks.room);
    });
    for (Index window = 0; window < band.windows(); window += kLanes) {
      for (Index output = 0; output < c.outputs; output += kLanes) {
        Words square[kLanes];
        SIMPLENN_UNROLL
        for (Index i = 0; i < kLanes; i++)
          square[i] = (Words)load(turned + (output + i) * picks.room + window, kLanes);
        transpose(square);
        for (Index i = 0; i < std::min(kLanes, band.windows() - window); i++) {
          const Index place = band.start() + (window + i) * c.outputs + output;
          put_sums((Floats)square[i], to, place, output, c.outputs - output);
        }
      }
    }
  }
}
