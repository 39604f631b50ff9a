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

constexpr Index kWidestPool = 11;  // A winner is one byte.
// A ReLU is one more entry of the window, whose value is always zero. This is its number.
constexpr int8_t kRectified = -1;

// Where a convolution's sums go, once they are pooled and have their bias.
struct Outputs {
  float* values;
  const float* bias = nullptr;
  const int8_t* given = nullptr;  // The winners to take. Without them, the largest entry wins.
  int8_t* found = nullptr;        // Where to keep those that it finds.
  bool rectifies = false;         // Whether a ReLU takes part in finding them.

  [[nodiscard]] Outputs from(Index place) const {
    return {values + place, bias, given ? given + place : nullptr, found ? found + place : nullptr,
            rectifies};
  }
};

// What a kernel is packed for: the outputs as they find their winners or take them, or the input's gradient.
enum class Purpose : uint8_t { kLargest, kOutputs, kInputGradient };

// kernels/normalisation.py has their names.
enum class Activation : uint8_t { kNone, kRelu, kGelu };

// Batch normalisation of x (groups, rows, channels), a scale and a bias per channel, and an activation.
struct Normalisation {
  Index groups, rows, channels;
  float epsilon;
  Activation activation;
  const float *x, *scale, *bias;
  float *means, *variances;  // (groups, channels)
  bool is_fixed;             // Whether those are constants, and not the statistics of x.
};

// x is (images, height, width, channels). y and its winners are (images, rows, columns, channels).
struct Pooling {
  Index images, height, width, channels;
  Index rows, columns;
  Index size, stride, padding;
};

// (rows, matrices, length)
struct Stack {
  Index rows, matrices, length;
  const float* numbers;
};

// A matrix is cut into blocks along its shorter side. solvers/direction.py has the constants.
struct Orthogonalising {
  Index rows, columns, widest, rounds;
  std::array<float, 3> quintic;
};

// x is (images, tokens, 3, heads, size): the queries, keys and values. y is (images, tokens, heads, size).
struct Attention {
  Index images, tokens, heads, size;
};

struct Convolutions {
  int depth;  // The numbers of channels must be multiples of it.
  Index (*packed_words)(const Convolution&, Purpose);
  void (*pack)(const Convolution&, Purpose, const float* kernel, uint32_t* packed);
  void (*outputs)(const Convolution&, const float* x, const uint32_t* packed, const Outputs&);
  void (*input_gradient)(const Convolution&, const float* dy, const uint32_t* packed, const int8_t* winners,
                         float* dx);
  void (*kernel_gradient)(const Convolution&, const float* x, const float* dy, const int8_t* winners,
                          float* dkernel, float* dbias);
  void (*attend)(const Attention&, const float* x, float* y);
  // Runs nothing but the innermost product, and gives the number of floating-point operations.
  double (*spin)(Index trips);
};

struct Layers {
  void (*normalise)(const Normalisation&, float* y);
  void (*tangent)(const Normalisation&, const float* dx, const float* dscale, const float* dbias, float* dy);
  void (*cotangent)(const Normalisation&, const float* dy, float* dx, float* dscale, float* dbias);
  void (*pool)(const Pooling&, const float* x, const Outputs&);
  void (*unpool)(const Pooling&, const float* dy, const int8_t* winners, float* dx);
  void (*exact_gelu)(const float* x, Index count, bool gives_slope, float* y);
};

struct Vectors {
  double (*dot)(const float* a, const float* b, Index length);
  void (*times_vectors)(const Stack&, const float* v, float* y);
  void (*combined_rows)(const Stack&, const float* u, float* y);
  void (*orthogonalise)(const Orthogonalising&, const Convolutions& long_products, const float* x, float* y);
};

template <typename T>
struct Matrices {
  void (*add_gram)(const T* rows, Index count, Index size, T* total);
  void (*row_products)(const T* left, Index rows, const T* right, Index columns, Index length, T* products);
  void (*cholesky)(const T* matrix, const T* shifts, Index size, T* factor);
  void (*solve)(const T* factor, const T* b, Index size, T* x);
};

// All kernels of an instruction set that rounds nothing to bfloat16.
struct Float32 {
  Convolutions convolutions;
  Layers layers;
  Vectors vectors;
  std::pair<Matrices<float>, Matrices<double>> matrices;
};

extern const Float32 kAvx2, kAvx512;
extern const Convolutions kBfloat16Convolutions;

// Working memory of this thread, aligned to 64 bytes. It lasts until the same slot is asked for again.
// The last is for a kernel that calls others.
enum class Slot : uint8_t { kLeft, kRight, kSums, kLines, kOwn };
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
