// XLA's entry points to the BLAS of SciPy, for the symmetric products that XLA would compute twice over.
#include <array>
#include <climits>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// BLAS takes every argument by its address, and its matrices column by column.
using Syrk = void (*)(const char*, const char*, const int*, const int*, const void*, const void*, const int*,
                      const void*, void*, const int*);
using Gemm = void (*)(const char*, const char*, const int*, const int*, const int*, const void*, const void*,
                      const int*, const void*, const int*, const void*, void*, const int*);

struct Blas {
  Syrk syrk;
  Gemm gemm;
};

// For float32, and then float64.
std::array<Blas, 2> routines;

bool is_double(const ffi::AnyBuffer& array) { return array.element_type() == ffi::F64; }

bool is_matrix_like(const ffi::AnyBuffer& array, const ffi::AnyBuffer& first) {
  const auto shape = array.dimensions();
  const bool is_real = array.element_type() == ffi::F32 || is_double(array);
  return is_real && array.element_type() == first.element_type() && shape.size() == 2 && shape[0] > 0 &&
         shape[1] > 0 && shape[0] <= INT_MAX && shape[1] <= INT_MAX &&
         routines.at(is_double(array) ? 1 : 0).syrk;
}

int side(const ffi::AnyBuffer& matrix, int axis) { return static_cast<int>(matrix.dimensions()[axis]); }

const void* one_like(const ffi::AnyBuffer& array) {
  static constexpr float kFloat = 1;
  static constexpr double kDouble = 1;
  return is_double(array) ? static_cast<const void*>(&kDouble) : &kFloat;
}

ffi::Error refusal() {
  return ffi::Error::InvalidArgument(
      "simplenn's compiled kernel does not cover this: the matrices' shapes or types");
}

// sum = total + rows' rows, on and above the diagonal.
ffi::Error add_gram(ffi::AnyBuffer total, ffi::AnyBuffer rows, ffi::Result<ffi::AnyBuffer> sum) {
  if (!is_matrix_like(total, rows) || !is_matrix_like(rows, rows) || !is_matrix_like(*sum, rows))
    return refusal();
  const int size = side(rows, 1), count = side(rows, 0);
  for (const int axis : {0, 1}) {
    if (side(total, axis) != size || side(*sum, axis) != size) return refusal();
  }
  if (sum->untyped_data() != total.untyped_data()) {
    std::memcpy(sum->untyped_data(), total.untyped_data(), total.size_bytes());
  }
  routines.at(is_double(rows) ? 1 : 0)
      .syrk("L", "N", &size, &count, one_like(rows), rows.untyped_data(), &size, one_like(rows),
            sum->untyped_data(), &size);
  return ffi::Error::Success();
}

// products = left right'.
ffi::Error row_products(ffi::AnyBuffer left, ffi::AnyBuffer right, ffi::Result<ffi::AnyBuffer> products) {
  if (!is_matrix_like(left, left) || !is_matrix_like(right, left) || !is_matrix_like(*products, left))
    return refusal();
  const int rows = side(left, 0), columns = side(right, 0), depth = side(left, 1);
  if (side(right, 1) != depth || side(*products, 0) != rows || side(*products, 1) != columns)
    return refusal();
  const double zero = 0;  // In float32 too.
  routines.at(is_double(left) ? 1 : 0)
      .gemm("T", "N", &columns, &rows, &depth, one_like(left), right.untyped_data(), &depth,
            left.untyped_data(), &depth, &zero, products->untyped_data(), &columns);
  return ffi::Error::Success();
}

auto two_matrices() {
  return ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_add_gram, add_gram, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_row_products, row_products, two_matrices());

extern "C" void simplenn_use_blas(Syrk ssyrk, Gemm sgemm, Syrk dsyrk, Gemm dgemm) {
  routines = {Blas{ssyrk, sgemm}, Blas{dsyrk, dgemm}};
}
