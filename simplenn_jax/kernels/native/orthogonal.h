// Newton and Schulz's rounds on the blocks of a matrix, with only two products that are as long as a block.
//
// A round maps a tall X to X P, where P = a + b G + c G^2 and G = X'X. The next G is P G P. So the rounds run
// on the small G alone, and their result is X times the product Q of all P.
#pragma once

#include "convolution.h"
#include "vectors.h"

// The product of two matrices, as a convolution of single pixels.
inline Convolution as_convolution(Index images, Index rows, Index width) {
  return {images, 1, rows / images, width, 1, rows / images, width, 1, 1, 0, 1};
}

inline void multiply(const Convolutions& kernels, const float* left, Index rows, const float* square,
                     Index width, float* product) {
  const Convolution c = as_convolution(1, rows, width);
  uint32_t* packed = scratch(Slot::kRight, kernels.packed_words(c, Purpose::kLargest));
  kernels.pack(c, Purpose::kLargest, square, packed);
  kernels.outputs(c, left, packed, {product});
}

// y = a y + b x
inline void mix(float a, float* y, float b, const float* x, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    store(y + i, a * load(y + i, count - i) + b * load(x + i, count - i), count - i);
  }
}

class Orthogonaliser {
 public:
  Orthogonaliser(const Orthogonalising& how, const Convolutions& long_products)
      : how_(how),
        long_products_(long_products),
        is_tall_(how.rows > how.columns),
        length_(std::max(how.rows, how.columns)),
        side_(std::min(how.rows, how.columns)),
        blocks_(ceiling(side_, how.widest)),
        each_(ceiling(side_, blocks_)),
        width_(each_ + each_ % 2),
        square_(width_ * width_),
        band_(floats(Slot::kOwn, 2 * kBand * width_ + (blocks_ + 3) * square_)),
        product_(band_ + kBand * width_),
        gram_(product_ + kBand * width_),
        polynomial_(gram_ + square_),
        spare_(polynomial_ + square_),
        factors_(spare_ + square_) {}

  void run(const float* x, float* y) {
    double squares = 0;
    for (Index block = 0; block < blocks_; block++) {
      find_gram(x, block);
      squares += find_factor(factors_ + block * square_);
    }
    mix(inverse_root(squares), factors_, 0, factors_, blocks_ * square_);
    for (Index block = 0; block < blocks_; block++) {
      for (Index first = 0; first < length_; first += kBand) {
        const Index rows = read_band(x, block, first);
        multiply(long_products_, band_, rows, factors_ + block * square_, width_, product_);
        copy_band(
            block, first,
            [&](Index outer, Index inner, Index count) {
              store(y + outer, load(product_ + inner, count), count);
            },
            [&](Index outer, Index inner) { y[outer] = product_[inner]; });
      }
    }
  }

 private:
  static constexpr Index kBand = 256;  // The rows of a tall block that are at hand at once.

  // It is 0 for 0, and NaN for a NaN.
  static float inverse_root(double squares) {
    return squares <= 0 ? 0 : static_cast<float>(1 / std::sqrt(squares));
  }

  // Calls vector(a place in the matrix, that in a band, the count) or else one(the two places), for all
  // numbers.
  template <typename Vector, typename One>
  SIMPLENN_INLINE void copy_band(Index block, Index first, Vector vector, One one) const {
    const Index start = block * each_, count = std::min(each_, side_ - start);
    for (Index row = first; row < std::min(first + kBand, length_); row++) {
      const Index inner = (row - first) * width_;
      for (Index i = 0; is_tall_ && i < count; i += kLanes)
        vector(row * side_ + start + i, inner + i, count - i);
      for (Index i = 0; !is_tall_ && i < count; i++) one((start + i) * length_ + row, inner + i);
    }
  }

  // Zeros make its sides even, because a word may hold two numbers. It gives the number of rows.
  Index read_band(const float* x, Index block, Index first) {
    const Index rows = 2 * ceiling(std::min(kBand, length_ - first), 2);
    std::fill_n(band_, rows * width_, 0.0F);
    copy_band(
        block, first,
        [&](Index outer, Index inner, Index count) {
          foresee(x + outer, 8 * side_);
          store(band_ + inner, load(x + outer, count), count);
        },
        [&](Index outer, Index inner) { band_[inner] = x[outer]; });
    return rows;
  }

  void find_gram(const float* x, Index block) {
    std::fill_n(gram_, square_, 0.0F);
    for (Index first = 0; first < length_; first += kBand) {
      const Convolution c = as_convolution(2, read_band(x, block, first), width_);
      long_products_.kernel_gradient(c, band_, band_, nullptr, spare_, nullptr);
      mix(1, gram_, 1, spare_, square_);
    }
  }

  [[nodiscard]] double trace() const {
    double sum = 0;
    for (Index i = 0; i < width_; i++) sum += gram_[i * (width_ + 1)];
    return sum;
  }

  // left = left right, in float32: G's small eigenvalues decide the result.
  void times(float* left, const float* right) {
    multiply(kConvolutions, left, width_, right, width_, spare_);
    std::copy_n(spare_, square_, left);
  }

  // Q, with the factor that first gives the block the norm 1. It gives the squared norm of X Q.
  double find_factor(float* factor) {
    const auto [a, b, c] = how_.quintic;
    const float scale = inverse_root(trace());
    mix(scale, gram_, 0, gram_, square_);
    mix(scale, gram_, 0, gram_, square_);
    for (Index round = 0; round < how_.rounds; round++) {
      multiply(kConvolutions, gram_, width_, gram_, width_, polynomial_);
      mix(c, polynomial_, b, gram_, square_);
      for (Index i = 0; i < width_; i++) polynomial_[i * (width_ + 1)] += a;
      times(gram_, polynomial_);  // The two commute.
      if (round == 0) {
        std::copy_n(polynomial_, square_, factor);
        mix(scale, factor, 0, factor, square_);
      } else {
        times(factor, polynomial_);
      }
      if (round + 1 < how_.rounds) times(gram_, polynomial_);
    }
    return dot(gram_, polynomial_, square_);  // The trace of their product.
  }

  const Orthogonalising how_;
  const Convolutions& long_products_;
  const bool is_tall_;
  const Index length_, side_, blocks_, each_, width_, square_;
  float *const band_, *const product_, *const gram_, *const polynomial_, *const spare_, *const factors_;
};

inline void orthogonalise(const Orthogonalising& how, const Convolutions& long_products, const float* x,
                          float* y) {
  Orthogonaliser(how, long_products).run(x, y);
}
