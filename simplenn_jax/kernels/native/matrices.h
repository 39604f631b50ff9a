// Symmetric products, Cholesky's factorisation and its solve, in float32 or float64.
//
// A symmetric matrix counts on and above its diagonal. Entries below it may change, and mean nothing.
#pragma once

#include "tiles.h"

template <typename T>
struct Dense {
  using Vector __attribute__((vector_size(sizeof(Floats)))) = T;
  static constexpr Index kWidth = sizeof(Vector) / sizeof(T), kPanel = 3 * kWidth;
  static constexpr Index kWords = kLanes / kWidth;  // Of one number.
  static constexpr Index kRun = 128;                // The depth of a panel that stays in the innermost cache.

  static SIMPLENN_INLINE Vector read(const T* from, Index count = kWidth) {
    return (Vector)load(from, count * kWords);
  }

  static SIMPLENN_INLINE void write(T* to, Vector values, Index count = kWidth) {
    store(to, (Floats)values, count * kWords);
  }

  static T* panels(Index columns) {
    return reinterpret_cast<T*>(scratch(Slot::kRight, ceiling(columns, kPanel) * kPanel * 2 * kRun * kWords));
  }

  struct Target {
    T* corner;
    Index step, rows, columns;
  };

  // target += sign times the sum over k of left(row, k) times row k of the panel.
  template <typename Left>
  static __attribute__((noinline)) void add_tile(const Target to, T sign, Index depth, const T* panel,
                                                 Left left) {
    for (Index i = 0; i < std::min<Index>(to.rows, kTileRows); i++) {
      for (Index v = 0; v < 3; v++) __builtin_prefetch(to.corner + i * to.step + v * kWidth);
    }
    Vector sums[kTileRows][3] = {};
    for (Index k = 0; k < depth; k++, panel += kPanel) {
      const Vector right[3] = {read(panel), read(panel + kWidth), read(panel + 2 * kWidth)};
      SIMPLENN_UNROLL
      for (int i = 0; i < kTileRows; i++) {
        const T factor = left(i, k);
        SIMPLENN_UNROLL
        for (int v = 0; v < 3; v++) sums[i][v] += factor * right[v];
      }
    }
    SIMPLENN_UNROLL
    for (int i = 0; i < kTileRows; i++) {
      if (i >= to.rows) break;
      SIMPLENN_UNROLL
      for (int v = 0; v < 3; v++) {
        T* place = to.corner + i * to.step + v * kWidth;
        const Index count = to.columns - v * kWidth;
        write(place, read(place, count) + sign * sums[i][v], count);
      }
    }
  }

  // Adds sign times rows' rows to the target, whose corner is on the diagonal. `rows` have the target's step.
  static void add_symmetric(const Target& to, T sign, const T* rows, Index count) {
    constexpr Index kBand = 10 * kPanel;  // The columns whose panels stay in the second cache.
    T* packed = panels(to.columns);
    const Index run = ceiling(count, ceiling(count, 2 * kRun));
    for (Index done = 0; done < count; done += run) {
      const Index depth = std::min(run, count - done);
      for (Index first = 0; first < to.columns; first += kPanel) {
        for (Index k = 0; k < depth; k++) {
          for (Index j = first; j < first + kPanel; j += kWidth) {
            write(packed + first * depth + k * kPanel + j - first,
                  read(rows + (done + k) * to.step + j, to.columns - j));
          }
        }
      }
      for (Index band = 0; band < to.columns; band += kBand) {
        const Index end = std::min(band + kBand, to.columns);
        for (Index i = 0; i < std::min(end, to.rows); i += kTileRows) {
          for (Index j = std::max(band, i / kPanel * kPanel); j < end; j += kPanel) {
            const T* left = packed + i / kPanel * kPanel * depth + i % kPanel;
            add_tile({to.corner + i * to.step + j, to.step, to.rows - i, to.columns - j}, sign, depth,
                     packed + j * depth,
                     [left](int row, Index k) SIMPLENN_INLINED { return left[k * kPanel + row]; });
          }
        }
      }
    }
  }

  static void add_gram(const T* rows, Index count, Index size, T* total) {
    add_symmetric({total, size, size, size}, 1, rows, count);
  }

  // products = left right'.
  static void row_products(const T* left, Index rows, const T* right, Index columns, Index length,
                           T* products) {
    std::fill_n(products, rows * columns, T{0});
    T* panel = panels(kPanel);
    for (Index done = 0; done < length; done += kRun) {
      const Index depth = std::min(kRun, length - done);
      for (Index j = 0; j < columns; j += kPanel) {
        for (Index lane = 0; lane < kPanel; lane++) {
          const T* from = right + std::min(j + lane, columns - 1) * length + done;
          for (Index k = 0; k < depth; k++) panel[k * kPanel + lane] = from[k];
        }
        for (Index i = 0; i < rows; i += kTileRows) {
          std::array<const T*, kTileRows> starts = {};
          for (int row = 0; row < kTileRows; row++)
            starts[row] = left + std::min(i + row, rows - 1) * length + done;
          add_tile({products + i * columns + j, columns, rows - i, columns - j}, 1, depth, panel,
                   [starts](int row, Index k) SIMPLENN_INLINED { return starts[row][k]; });
        }
      }
    }
  }

  // to = scale (to - factor from).
  static SIMPLENN_INLINE void eliminate(T* to, T scale, T factor, const T* from, Index count) {
    Index j = 0;
    for (; j + kWidth <= count; j += kWidth) write(to + j, scale * (read(to + j) - factor * read(from + j)));
    const Index rest = count - j;
    write(to + j, scale * (read(to + j, rest) - factor * read(from + j, rest)), rest);
  }

  // The rows from `first` to `end` of the factor, in a matrix from which all earlier ones have been taken.
  static void factorise(T* matrix, Index size, Index first, Index end) {  // NOLINT(misc-no-recursion)
    if (end - first > kTileRows) {
      const Index middle = first + ceiling(end - first, Index{2} * kTileRows) * kTileRows;
      factorise(matrix, size, first, middle);
      add_symmetric({matrix + middle * size + middle, size, end - middle, size - middle}, -1,
                    matrix + first * size + middle, middle - first);
      factorise(matrix, size, middle, end);
      return;
    }
    for (Index i = first; i < end; i++) {
      T* row = matrix + i * size + i;
      for (const T* above = row - (i - first) * size; above < row; above += size)
        eliminate(row, 1, *above, above, size - i);
      eliminate(row, *row > 0 ? 1 / std::sqrt(*row) : static_cast<T>(NAN), 0, row, size - i);
      std::fill_n(row - i, i, T{0});
    }
  }

  // The upper triangular U with U'U = matrix + diag(shifts). It has a NaN if there is none.
  static void cholesky(const T* matrix, const T* shifts, Index size, T* factor) {
    for (Index i = 0; i < size; i++) {
      std::copy_n(matrix + i * size + i, size - i, factor + i * size + i);
      factor[i * size + i] += shifts[i];
    }
    factorise(factor, size, 0, size);
  }

  // x = (U'U)^-1 b.
  static void solve(const T* factor, const T* b, Index size, T* x) {
    std::copy_n(b, size, x);
    for (Index i = 0; i < size; i++) {
      const T* row = factor + i * size + i;
      x[i] /= *row;
      eliminate(x + i + 1, 1, x[i], row + 1, size - i - 1);
    }
    for (Index i = size - 1; i >= 0; i--) {
      const T* row = factor + i * size;
      Vector sums[2] = {};
      for (Index j = i + 1; j < size; j += 2 * kWidth) {
        sums[0] += read(row + j, size - j) * read(x + j, size - j);
        sums[1] += read(row + j + kWidth, size - j - kWidth) * read(x + j + kWidth, size - j - kWidth);
      }
      T sum = 0;
      for (Index lane = 0; lane < kWidth; lane++) sum += sums[0][lane] + sums[1][lane];
      x[i] = (x[i] - sum) / row[i];
    }
  }
};

template <typename T>
constexpr Matrices<T> kMatrices = {Dense<T>::add_gram, Dense<T>::row_products, Dense<T>::cholesky,
                                   Dense<T>::solve};
