// The handlers of matrices.h.
#pragma once

#include "handling.h"

namespace simplenn {

using Matrix = ffi::AnyBuffer;
using MatrixResult = ffi::Result<ffi::AnyBuffer>;

// Calls run(the kernels, then each array's numbers), if the shapes `fit` and all have one type of float.
template <typename Run, typename... Arrays>
ffi::Error with_matrices(int64_t instructions, bool fit, Run run, const Matrix& result,
                         const Arrays&... arrays) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  if (!fit) return refusal("matrices whose shapes do not belong together");
  const ffi::DataType type = result.element_type();
  if ((type != ffi::F32 && type != ffi::F64) || ((arrays.element_type() != type) || ...))
    return refusal("the matrices' types");
  const auto& both = in_float32(instructions).matrices;
  return with_memory([&] {
    if (type == ffi::F32) {
      run(both.first, result.typed_data<float>(), arrays.template typed_data<float>()...);
    } else {
      run(both.second, result.typed_data<double>(), arrays.template typed_data<double>()...);
    }
  });
}

// The sides of a matrix; or zeros, which fit nothing, for an array that is none.
inline std::pair<Index, Index> sides(const Matrix& matrix) {
  const Shape shape = matrix.dimensions();
  return is_filled(shape, 2) ? std::pair<Index, Index>(shape[0], shape[1]) : std::pair<Index, Index>();
}

inline bool has(const Matrix& array, std::initializer_list<int64_t> shape) {
  return is(array.dimensions(), shape) && array.element_count() > 0;
}

inline ffi::Error add_gram(Matrix total, Matrix rows, MatrixResult sum, int64_t instructions) {
  const Index count = sides(rows).first, size = sides(rows).second;
  const auto run = [&](const auto& kernels, auto* to, const auto* before, const auto* numbers) {
    if (to != before) std::copy_n(before, size * size, to);
    kernels.add_gram(numbers, count, size, to);
  };
  return with_matrices(instructions, has(total, {size, size}) && has(*sum, {size, size}), run, *sum, total,
                       rows);
}

inline ffi::Error row_products(Matrix left, Matrix right, MatrixResult products, int64_t instructions) {
  const Index rows = sides(left).first, length = sides(left).second, columns = sides(right).first;
  const auto run = [&](const auto& kernels, auto* to, const auto* first, const auto* second) {
    kernels.row_products(first, rows, second, columns, length, to);
  };
  return with_matrices(instructions, has(right, {columns, length}) && has(*products, {rows, columns}), run,
                       *products, left, right);
}

inline ffi::Error cholesky(Matrix matrix, Matrix shifts, MatrixResult factor, int64_t instructions) {
  const Index size = sides(matrix).first;
  const auto run = [&](const auto& kernels, auto* to, const auto* numbers, const auto* diagonal) {
    kernels.cholesky(numbers, diagonal, size, to);
  };
  return with_matrices(instructions,
                       has(matrix, {size, size}) && has(shifts, {size}) && has(*factor, {size, size}), run,
                       *factor, matrix, shifts);
}

inline ffi::Error solve(Matrix factor, Matrix b, MatrixResult x, int64_t instructions) {
  const Index size = sides(factor).first;
  const auto run = [&](const auto& kernels, auto* to, const auto* numbers, const auto* right) {
    kernels.solve(numbers, right, size, to);
  };
  return with_matrices(instructions, has(factor, {size, size}) && has(b, {size}) && has(*x, {size}), run, *x,
                       factor, b);
}

inline auto two_matrices() {
  return ffi::Ffi::Bind().Arg<Matrix>().Arg<Matrix>().Ret<Matrix>().Attr<int64_t>("instructions");
}

}  // namespace simplenn
