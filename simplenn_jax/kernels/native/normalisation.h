// Batch normalisation with its scale, bias and activation, and the two linear maps that are its derivative.
//
// Each takes one vector of channels in one group at a time, so that its second pass finds them in the cache.
#pragma once

#include "activations.h"

struct Column {
  Index offset, statistic, channel, count;  // In x, in the means, and in the scale; and the lanes in use.
};

template <typename Visit>
SIMPLENN_INLINE void for_columns(const Normalisation& n, Visit visit) {
  for (Index group = 0; group < n.groups; group++) {
    for (Index channel = 0; channel < n.channels; channel += kLanes) {
      const Index offset = group * n.rows * n.channels + channel;
      visit(Column{offset, group * n.channels + channel, channel, n.channels - channel});
    }
  }
}

struct Means {
  Floats first, second;
};

// Of the two vectors that term(place) gives for each row. Partial sums keep the rounding small in a long
// column.
template <typename Term>
SIMPLENN_INLINE Means column_means(const Normalisation& n, const Column& column, Term term) {
  constexpr Index kRun = 64;
  Means total = {};
  for (Index start = 0; start < n.rows; start += kRun) {
    Means part = {};
    for (Index row = start; row < std::min(start + kRun, n.rows); row++) {
      const Means terms = term(column.offset + row * n.channels);
      part = {part.first + terms.first, part.second + terms.second};
    }
    total = {total.first + part.first, total.second + part.second};
  }
  const float share = 1.0F / static_cast<float>(n.rows);
  return {total.first * share, total.second * share};
}

// The map of one column, once its statistics are known.
struct Affine {
  Floats mean, inverse_deviation, scale, bias;
  const float* x;
  Index count;
  Activation activation;

  SIMPLENN_INLINE Affine(const Normalisation& n, const Column& column, const float* statistics)
      : mean(load(statistics + column.statistic, column.count)),
        inverse_deviation(load(statistics + n.groups * n.channels + column.statistic, column.count) +
                          n.epsilon),
        scale(load(n.scale + column.channel, column.count)),
        bias(load(n.bias + column.channel, column.count)),
        x(n.x),
        count(column.count),
        activation(n.activation) {
    for (Index lane = 0; lane < kLanes; lane++)
      inverse_deviation[lane] = 1 / std::sqrt(inverse_deviation[lane]);
  }

  [[nodiscard]] SIMPLENN_INLINE Floats normal(Index place) const {
    return (load(x + place, count) - mean) * inverse_deviation;
  }

  [[nodiscard]] SIMPLENN_INLINE Floats output(Floats normal) const {
    return multiply_add(normal, scale, bias);
  }

  [[nodiscard]] SIMPLENN_INLINE Floats gated(Floats normal, Floats value) const {
    return times_slope(activation, output(normal), value);
  }
};

inline void normalise(const Normalisation& given, float* y, float* statistics) {
  const Normalisation n = given;
  for_columns(n, [&](const Column& column) {
    const auto value = [&](Index place) { return load(n.x + place, column.count); };
    const Floats mean = column_means(n, column, [&](Index place) { return Means{value(place), {}}; }).first;
    const Floats variance = column_means(n, column, [&](Index place) {
                              const Floats centred = value(place) - mean;
                              return Means{centred * centred, {}};
                            }).first;
    store(statistics + column.statistic, mean, column.count);
    store(statistics + n.groups * n.channels + column.statistic, variance, column.count);
    const Affine map(n, column, statistics);
    for (Index row = 0, place = column.offset; row < n.rows; row++, place += n.channels) {
      store(y + place, activated(map.activation, map.output(map.normal(place))), column.count);
    }
  });
}

// With z the normalised x, dz = (dx - mean(dx) - z mean(z dx)) / deviation. That map is its own transpose.
inline void tangent(const Normalisation& given, const float* statistics, const float* dx, const float* dscale,
                    const float* dbias, float* dy) {
  const Normalisation n = given;
  for_columns(n, [&](const Column& column) {
    const Affine map(n, column, statistics);
    const Means means = column_means(n, column, [&](Index place) {
      const Floats change = load(dx + place, column.count);
      return Means{change, change * map.normal(place)};
    });
    const Floats gain = map.scale * map.inverse_deviation;
    const Floats slope = load(dscale + column.channel, column.count) - gain * means.second;
    const Floats shift = load(dbias + column.channel, column.count) - gain * means.first;
    for (Index row = 0, place = column.offset; row < n.rows; row++, place += n.channels) {
      const Floats normal = map.normal(place);
      store(dy + place, map.gated(normal, gain * load(dx + place, column.count) + slope * normal + shift),
            column.count);
    }
  });
}

inline void cotangent(const Normalisation& given, const float* statistics, const float* dy, float* dx,
                      float* dscale, float* dbias) {
  const Normalisation n = given;
  std::fill_n(dscale, n.channels, 0.0F);
  std::fill_n(dbias, n.channels, 0.0F);
  for_columns(n, [&](const Column& column) {
    const Affine map(n, column, statistics);
    const Means means = column_means(n, column, [&](Index place) {
      const Floats normal = map.normal(place);
      const Floats change = map.gated(normal, load(dy + place, column.count));
      store(dx + place, change, column.count);  // The second pass takes it from there.
      return Means{change, change * normal};
    });
    const auto add = [&](float* total, Floats mean) {
      const Floats sum = load(total + column.channel, column.count) + mean * static_cast<float>(n.rows);
      store(total + column.channel, sum, column.count);
    };
    add(dbias, means.first);
    add(dscale, means.second);
    const Floats gain = map.scale * map.inverse_deviation;
    for (Index row = 0, place = column.offset; row < n.rows; row++, place += n.channels) {
      const Floats normal = map.normal(place);
      const Floats change = load(dx + place, column.count);
      store(dx + place, gain * (change - means.first - normal * means.second), column.count);
    }
  });
}

constexpr Normalisations kNormalisations = {normalise, tangent, cotangent};
