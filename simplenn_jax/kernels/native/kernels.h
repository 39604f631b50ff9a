// What the handlers ask of each instruction set. All arrays are dense and row-major.
#pragma once

// Every standard header is included here, before a file turns its instruction set on. An inline function
// of the library is shared between the files, and so must run on any processor.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

namespace simplenn {

using Index = std::ptrdiff_t;

// A convolution, and then a max-pool without overlap.
//
// x is (images, height, width, inputs), and the kernel (size, size, inputs, outputs). y and its winners are
// (images, rows, columns, outputs). The entry at row i and column j of a window is the winner j * pool + i.
struct Convolution {
  Index images, height, width, inputs;
  Index rows, columns, outputs;
  Index size, stride, padding, pool;
};

// Where a pool is larger than 1, the winners are either given or to be found.
struct Winners {
  const int8_t* given;
  int8_t* found;
};

// kernels/normalisation.py has their names.
enum class Activation : uint8_t { kNone, kRelu, kGelu };

// Batch normalisation of x (groups, rows, channels), a scale and a bias per channel, and an activation.
// The statistics are (2, groups, channels): the means, and then the variances.
struct Normalisation {
  Index groups, rows, channels;
  float epsilon;
  Activation activation;
  const float *x, *scale, *bias;
};

// x is (images, tokens, 3, heads, size): the queries, keys and values. y is (images, tokens, heads, size).
struct Attention {
  Index images, tokens, heads, size;
};

struct Convolutions {
  int depth;  // The numbers of channels must be multiples of it.
  void (*outputs)(const Convolution&, const float* x, const float* kernel, Winners, float* y);
  void (*input_gradient)(const Convolution&, const float* dy, const float* kernel, const int8_t*, float* dx);
  void (*kernel_gradient)(const Convolution&, const float* x, const float* dy, const int8_t*, float* dk);
  void (*attend)(const Attention&, const float* x, float* y);
  // Runs nothing but the innermost product, and gives the number of floating-point operations.
  double (*spin)(Index trips);
};

struct Normalisations {
  void (*outputs)(const Normalisation&, float* y, float* statistics);
  void (*tangent)(const Normalisation&, const float* statistics, const float* dx, const float* dscale,
                  const float* dbias, float* dy);
  void (*cotangent)(const Normalisation&, const float* statistics, const float* dy, float* dx, float* dscale,
                    float* dbias);
  void (*exact_gelu)(const float* x, Index count, bool gives_slope, float* y);
};

template <typename T>
struct Matrices {
  void (*add_gram)(const T* rows, Index count, Index size, T* total);
  void (*row_products)(const T* left, Index rows, const T* right, Index columns, Index length, T* products);
  void (*cholesky)(const T* matrix, const T* shifts, Index size, T* factor);
  void (*solve)(const T* factor, const T* b, Index size, T* x);
};

using BothMatrices = std::pair<Matrices<float>, Matrices<double>>;

extern const BothMatrices kAvx2Matrices, kAvx512Matrices;
extern const Convolutions kAvx2Convolutions, kAvx512Convolutions, kBfloat16Convolutions;
extern const Normalisations kAvx2Normalisations, kAvx512Normalisations;

// Working memory of this thread, aligned to 64 bytes. It lasts until the same slot is asked for again.
enum class Slot : uint8_t { kLeft, kRight, kSums, kLines };
uint32_t* scratch(Slot slot, Index words);

}  // namespace simplenn

// The functions between these two may use the named instructions.
#define SIMPLENN_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define SIMPLENN_TARGET(names) \
  SIMPLENN_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define SIMPLENN_END_TARGET SIMPLENN_PRAGMA(clang attribute pop)
#else
#define SIMPLENN_TARGET(names) SIMPLENN_PRAGMA(GCC target(names))
#define SIMPLENN_END_TARGET
#endif
#define SIMPLENN_UNROLL SIMPLENN_PRAGMA(GCC unroll 32)
#define SIMPLENN_INLINE inline __attribute__((always_inline))
// For a lambda that touches an array of vectors, which would else be kept in memory.
#define SIMPLENN_INLINED __attribute__((always_inline))
