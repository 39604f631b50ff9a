// Batch normalisation with its scale, bias and activation, and the two linear maps that are its derivative.
//
// Each takes one group at a time, so that its later passes find it in a cache, and reads it in order.
#pragma once

#include "activations.h"
#include "tiles.h"

constexpr Index kRun = 16;  // Rows.

// One vector of channels in one group.
struct Column {
  Floats mean, inverse_deviation, scale, bias;
  Floats first, second;  // Two means over its rows, which a pass leaves for the next.
  Index channel, count;  // The lanes in use.
  Index ahead;           // From one place to that of a later run.

  [[nodiscard]] SIMPLENN_INLINE Floats at(const float* array, Index place) const {
    return load(array + place, count);
  }
  // For an array of the shape of x, which is read for the first time.
  [[nodiscard]] SIMPLENN_INLINE Floats fetched(const float* array, Index place) const {
    foresee(array + place, ahead);
    return at(array, place);
  }
  SIMPLENN_INLINE void put(float* array, Index place, Floats values) const {
    store(array + place, values, count);
  }
  [[nodiscard]] SIMPLENN_INLINE Floats normal(Floats x) const { return (x - mean) * inverse_deviation; }
  [[nodiscard]] SIMPLENN_INLINE Floats output(Floats normal) const {
    return multiply_add(normal, scale, bias);
  }
};

struct Terms {
  Floats first, second;
};

class Group {
 public:
  Group(const Normalisation& n, Index number)
      : n_(n),
        number_(number),
        size_(ceiling(n.channels, kLanes)),
        columns_(reinterpret_cast<Column*>(
            scratch(Slot::kSums, size_ * Index{sizeof(Column) / sizeof(uint32_t)}))) {
    for (Index i = 0; i < size_; i++) {
      Column& column = columns_[i] = Column{};
      column.channel = i * kLanes;
      column.count = n.channels - column.channel;
      column.ahead = 2 * kRun * n.channels;
      column.scale = column.at(n.scale, column.channel);
      column.bias = column.at(n.bias, column.channel);
    }
  }

  [[nodiscard]] Column* begin() const { return columns_; }
  [[nodiscard]] Column* end() const { return columns_ + size_; }

  // In the means and the variances.
  [[nodiscard]] Index place(const Column& column) const { return number_ * n_.channels + column.channel; }

  void take_statistics() const {
    for (Column& column : *this) {
      column.mean = column.at(n_.means, place(column));
      const Floats squares = column.at(n_.variances, place(column)) + n_.epsilon;
      for (Index lane = 0; lane < kLanes; lane++)
        column.inverse_deviation[lane] = 1 / std::sqrt(squares[lane]);
    }
  }

  // Calls visit(column, place) for each vector.
  template <typename Visit>
  SIMPLENN_INLINE void for_each(Visit visit) const {
    for_runs([&](const Column& stored, Index first, Index end) SIMPLENN_INLINED {
      const Column column = stored;
      for (Index place = first; place < end; place += n_.channels) visit(column, place);
    });
  }

  // Leaves in each column the means of the two vectors that term(column, place) gives.
  template <typename Term>
  SIMPLENN_INLINE void average(Term term) const {
    for (Column& column : *this) column.first = column.second = Floats{};
    const float share = 1.0F / static_cast<float>(n_.rows);
    for_runs([&](Column& stored, Index first, Index end) SIMPLENN_INLINED {
      const Column column = stored;
      Terms sums = {};
      for (Index place = first; place < end; place += n_.channels) {
        const Terms terms = term(column, place);
        sums = {sums.first + terms.first, sums.second + terms.second};
      }
      stored.first += sums.first;
      stored.second += sums.second;
    });
    for (Column& column : *this) {
      column.first *= share;
      column.second *= share;
    }
  }

 private:
  // A few rows at a time are read almost in order, and their partial sums keep the rounding small.
  template <typename Visit>
  SIMPLENN_INLINE void for_runs(Visit visit) const {
    const Index run = n_.rows > 16384 ? 4 * kRun : kRun;
    for (Index row = 0; row < n_.rows; row += run) {
      const Index first = (number_ * n_.rows + row) * n_.channels;
      const Index end = first + std::min(run, n_.rows - row) * n_.channels;
      for (Column& column : *this) visit(column, first + column.channel, end);
    }
  }

  const Normalisation n_;
  const Index number_, size_;
  Column* const columns_;
};

inline void measure(const Normalisation& n, const Group& group) {
  group.average([&](const Column& column, Index place)
                    SIMPLENN_INLINED { return Terms{column.fetched(n.x, place), {}}; });
  for (Column& column : group) column.mean = column.first;
  group.average([&](const Column& column, Index place) SIMPLENN_INLINED {
    const Floats centred = column.at(n.x, place) - column.mean;
    return Terms{centred * centred, {}};
  });
  for (const Column& column : group) {
    column.put(n.means, group.place(column), column.mean);
    column.put(n.variances, group.place(column), column.first);
  }
}

// `y` may be x.
inline void normalise(const Normalisation& given, float* y) {
  const Normalisation n = given;
  for (Index number = 0; number < n.groups; number++) {
    const Group group(n, number);
    if (!n.is_fixed) measure(n, group);
    group.take_statistics();
    group.for_each([&](const Column& column, Index place) SIMPLENN_INLINED {
      foresee(y + place, column.ahead);
      column.put(y, place, activated(n.activation, column.output(column.normal(column.fetched(n.x, place)))));
    });
  }
}

// With z the normalised x, dz = (dx - mean(dx) - z mean(z dx)) / deviation. That map is its own transpose.
// With fixed statistics, the two means stay zero.
SIMPLENN_INLINE Floats projected(const Column& column, Floats normal, Floats change) {
  return column.scale * column.inverse_deviation * (change - column.first - normal * column.second);
}

inline void tangent(const Normalisation& given, const float* dx, const float* dscale, const float* dbias,
                    float* dy) {
  const Normalisation n = given;
  for (Index number = 0; number < n.groups; number++) {
    const Group group(n, number);
    group.take_statistics();
    if (!n.is_fixed) {
      group.average([&](const Column& column, Index place) SIMPLENN_INLINED {
        const Floats change = column.fetched(dx, place);
        return Terms{change, change * column.normal(column.fetched(n.x, place))};
      });
    }
    group.for_each([&](const Column& column, Index place) SIMPLENN_INLINED {
      const Floats normal = column.normal(column.fetched(n.x, place));
      const Floats own = column.at(dscale, column.channel) * normal + column.at(dbias, column.channel);
      const Floats change = projected(column, normal, column.fetched(dx, place)) + own;
      column.put(dy, place, times_slope(n.activation, column.output(normal), change));
    });
  }
}

inline void cotangent(const Normalisation& given, const float* dy, float* dx, float* dscale, float* dbias) {
  const Normalisation n = given;
  const auto rows = static_cast<float>(n.rows);
  std::fill_n(dscale, n.channels, 0.0F);
  std::fill_n(dbias, n.channels, 0.0F);
  for (Index number = 0; number < n.groups; number++) {
    const Group group(n, number);
    group.take_statistics();
    group.average([&](const Column& column, Index place) SIMPLENN_INLINED {
      const Floats normal = column.normal(column.fetched(n.x, place));
      const Floats change = times_slope(n.activation, column.output(normal), column.fetched(dy, place));
      foresee(dx + place, column.ahead);
      // A second pass takes the change from there, unless the statistics are fixed.
      column.put(dx, place, n.is_fixed ? column.scale * column.inverse_deviation * change : change);
      return Terms{change, change * normal};
    });
    for (const Column& column : group) {
      column.put(dbias, column.channel, column.at(dbias, column.channel) + rows * column.first);
      column.put(dscale, column.channel, column.at(dscale, column.channel) + rows * column.second);
    }
    if (n.is_fixed) continue;
    group.for_each([&](const Column& column, Index place) SIMPLENN_INLINED {
      column.put(dx, place, projected(column, column.normal(column.at(n.x, place)), column.at(dx, place)));
    });
  }
}
