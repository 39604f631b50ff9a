// XLA's entry points. Each checks its shapes and the processor, and then calls one instruction set's kernel.
#include <array>
#include <initializer_list>
#include <memory>
#include <new>
#include <string_view>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace simplenn {

// The attributes of the calls.
struct Geometry {
  int64_t instructions, stride, padding, pool;
};

struct Normalising {
  int64_t instructions;
  float epsilon;
  int64_t activation;
};

}  // namespace simplenn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(simplenn::Geometry, StructMember<int64_t>("instructions"),
                                      StructMember<int64_t>("stride"), StructMember<int64_t>("padding"),
                                      StructMember<int64_t>("pool"));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(simplenn::Normalising, StructMember<int64_t>("instructions"),
                                      StructMember<float>("epsilon"), StructMember<int64_t>("activation"));

namespace simplenn {
namespace {

namespace ffi = xla::ffi;
using Input = ffi::Buffer<ffi::F32>;
using Result = ffi::ResultBuffer<ffi::F32>;
using Bytes = ffi::Buffer<ffi::S8>;
using Shape = ffi::Span<const int64_t>;

// Each includes those before it. compiled.py has their names.
enum class Instructions : uint8_t { kNone, kAvx2, kAvx512, kBfloat16 };

Instructions best_instructions() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Instructions::kNone;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (!wide) return Instructions::kAvx2;
  return __builtin_cpu_supports("avx512bf16") ? Instructions::kBfloat16 : Instructions::kAvx512;
}

bool can_run(int64_t instructions) {
  return instructions > 0 && instructions <= static_cast<int64_t>(best_instructions());
}

const Convolutions& convolutions(int64_t instructions) {
  const std::array all = {&kAvx2Convolutions, &kAvx512Convolutions, &kBfloat16Convolutions};
  return *all.at(instructions - 1);
}

const Normalisations& normalisations(int64_t instructions) {
  return instructions == static_cast<int64_t>(Instructions::kAvx2) ? kAvx2Normalisations
                                                                   : kAvx512Normalisations;
}

bool is(Shape shape, std::initializer_list<int64_t> wanted) {
  return std::equal(shape.begin(), shape.end(), wanted.begin(), wanted.end());
}

bool is_filled(Shape shape, size_t rank) {
  return shape.size() == rank &&
         std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size > 0; });
}

ffi::Error refusal(std::string_view cause) {
  return ffi::Error::InvalidArgument(
      std::string("simplenn's compiled kernel does not cover this: ").append(cause));
}

template <typename Run>
ffi::Error with_memory(Run run) {
  try {
    run();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "no memory for a compiled kernel's working space"};
  }
  return ffi::Error::Success();
}

// Calls run(the kernels, the convolution), if the arrays belong together.
template <typename Run>
ffi::Error convolve(const Geometry& g, Shape x, Shape kernel, Shape y, Shape winners, Run run) {
  constexpr int64_t kWidestPool = 11;  // A winner is one byte.
  if (!can_run(g.instructions)) return refusal("the processor lacks its instructions");
  if (g.stride < 1 || g.padding < 0 || g.pool < 1 || g.pool > kWidestPool) return refusal("the geometry");
  if (!is_filled(x, 4) || !is_filled(kernel, 4) || !is_filled(y, 4))
    return refusal("an empty array, or its rank");
  const Convolution c = {x[0], x[1], x[2], x[3], y[1], y[2], y[3], kernel[0], g.stride, g.padding, g.pool};
  const auto count = [&](Index length) {
    const Index room = length + 2 * c.padding - c.size;
    return room < 0 ? 0 : (room / c.stride + 1) / c.pool;
  };
  if (!is(kernel, {c.size, c.size, c.inputs, c.outputs})) return refusal("the kernel's shape");
  if (!is(y, {c.images, count(c.height), count(c.width), c.outputs})) return refusal("the outputs' shape");
  if (c.pool > 1 && !is(winners, {c.images, c.rows, c.columns, c.outputs}))
    return refusal("the winners' shape");
  const Convolutions& kernels = convolutions(g.instructions);
  if (c.inputs % kernels.depth != 0 || c.outputs % kernels.depth != 0)
    return refusal("an odd number of channels");
  return with_memory([&] { run(kernels, c); });
}

const int8_t* if_pooled(const Geometry& g, const Bytes& winners) {
  return g.pool > 1 ? winners.typed_data() : nullptr;
}

ffi::Error largest(Input x, Input kernel, Result y, ffi::Result<Bytes> winners, Geometry g) {
  return convolve(g, x.dimensions(), kernel.dimensions(), y->dimensions(), winners->dimensions(),
                  [&](const Convolutions& kernels, const Convolution& c) {
                    const Winners found = {nullptr, c.pool > 1 ? winners->typed_data() : nullptr};
                    kernels.outputs(c, x.typed_data(), kernel.typed_data(), found, y->typed_data());
                  });
}

ffi::Error outputs(Input x, Input kernel, Bytes winners, Result y, Geometry g) {
  return convolve(g, x.dimensions(), kernel.dimensions(), y->dimensions(), winners.dimensions(),
                  [&](const Convolutions& kernels, const Convolution& c) {
                    const Winners given = {if_pooled(g, winners), nullptr};
                    kernels.outputs(c, x.typed_data(), kernel.typed_data(), given, y->typed_data());
                  });
}

ffi::Error input_gradient(Input dy, Input kernel, Bytes winners, Result dx, Geometry g) {
  return convolve(g, dx->dimensions(), kernel.dimensions(), dy.dimensions(), winners.dimensions(),
                  [&](const Convolutions& kernels, const Convolution& c) {
                    kernels.input_gradient(c, dy.typed_data(), kernel.typed_data(), if_pooled(g, winners),
                                           dx->typed_data());
                  });
}

ffi::Error kernel_gradient(Input x, Input dy, Bytes winners, Result gradient, Geometry g) {
  return convolve(g, x.dimensions(), gradient->dimensions(), dy.dimensions(), winners.dimensions(),
                  [&](const Convolutions& kernels, const Convolution& c) {
                    kernels.kernel_gradient(c, x.typed_data(), dy.typed_data(), if_pooled(g, winners),
                                            gradient->typed_data());
                  });
}

ffi::Error attention(Input x, Result y, int64_t instructions) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  const Shape shape = y->dimensions();
  if (!is_filled(shape, 4)) return refusal("an empty array, or its rank");
  const Attention a = {shape[0], shape[1], shape[2], shape[3]};
  if (!is(x.dimensions(), {a.images, a.tokens, 3, a.heads, a.size})) return refusal("the outputs' shape");
  const Convolutions& kernels = convolutions(instructions);
  if (a.size % kernels.depth != 0) return refusal("an odd number of channels");
  return with_memory([&] { kernels.attend(a, x.typed_data(), y->typed_data()); });
}

// Calls run(the kernels, the normalisation), if `images` are shaped like x and `vectors` like the scale.
template <typename Run>
ffi::Error normalise(const Normalising& how, const Input& x, const Input& scale, const Input& bias,
                     Shape statistics, std::initializer_list<Shape> images,
                     std::initializer_list<Shape> vectors, Run run) {
  if (!can_run(how.instructions)) return refusal("the processor lacks its instructions");
  if (how.activation < 0 || how.activation > static_cast<int64_t>(Activation::kGelu))
    return refusal("the activation");
  const Shape shape = x.dimensions();
  if (!is_filled(shape, 3)) return refusal("an empty array, or its rank");
  const Normalisation n = {shape[0],
                           shape[1],
                           shape[2],
                           how.epsilon,
                           static_cast<Activation>(how.activation),
                           x.typed_data(),
                           scale.typed_data(),
                           bias.typed_data()};
  const auto is_vector = [&](Shape other) { return is(other, {n.channels}); };
  const auto is_like_x = [&](Shape other) { return is(other, {n.groups, n.rows, n.channels}); };
  const bool fits = is_vector(scale.dimensions()) && is_vector(bias.dimensions()) &&
                    is(statistics, {2, n.groups, n.channels}) &&
                    std::all_of(images.begin(), images.end(), is_like_x) &&
                    std::all_of(vectors.begin(), vectors.end(), is_vector);
  if (!fits) return refusal("shapes that differ from those of x");
  return with_memory([&] { run(normalisations(how.instructions), n); });
}

ffi::Error normalised(Input x, Input scale, Input bias, Result y, Result statistics, Normalising how) {
  return normalise(how, x, scale, bias, statistics->dimensions(), {y->dimensions()}, {},
                   [&](const Normalisations& kernels, const Normalisation& n) {
                     kernels.outputs(n, y->typed_data(), statistics->typed_data());
                   });
}

ffi::Error tangent(Input x, Input scale, Input bias, Input statistics, Input dx, Input dscale, Input dbias,
                   Result dy, Normalising how) {
  return normalise(how, x, scale, bias, statistics.dimensions(), {dx.dimensions(), dy->dimensions()},
                   {dscale.dimensions(), dbias.dimensions()},
                   [&](const Normalisations& kernels, const Normalisation& n) {
                     kernels.tangent(n, statistics.typed_data(), dx.typed_data(), dscale.typed_data(),
                                     dbias.typed_data(), dy->typed_data());
                   });
}

ffi::Error cotangent(Input x, Input scale, Input bias, Input statistics, Input dy, Result dx, Result dscale,
                     Result dbias, Normalising how) {
  return normalise(how, x, scale, bias, statistics.dimensions(), {dy.dimensions(), dx->dimensions()},
                   {dscale->dimensions(), dbias->dimensions()},
                   [&](const Normalisations& kernels, const Normalisation& n) {
                     kernels.cotangent(n, statistics.typed_data(), dy.typed_data(), dx->typed_data(),
                                       dscale->typed_data(), dbias->typed_data());
                   });
}

ffi::Error gelu(Input x, Result y, int64_t instructions, bool slope) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  if (x.element_count() != y->element_count()) return refusal("the outputs' shape");
  normalisations(instructions)
      .exact_gelu(x.typed_data(), static_cast<Index>(x.element_count()), slope, y->typed_data());
  return ffi::Error::Success();
}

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
  const BothMatrices& both =
      instructions == static_cast<int64_t>(Instructions::kAvx2) ? kAvx2Matrices : kAvx512Matrices;
  return with_memory([&] {
    if (type == ffi::F32) {
      run(both.first, result.typed_data<float>(), arrays.template typed_data<float>()...);
    } else {
      run(both.second, result.typed_data<double>(), arrays.template typed_data<double>()...);
    }
  });
}

// The sides of a matrix; or zeros, which fit nothing, for an array that is none.
std::pair<Index, Index> sides(const Matrix& matrix) {
  const Shape shape = matrix.dimensions();
  return is_filled(shape, 2) ? std::pair<Index, Index>(shape[0], shape[1]) : std::pair<Index, Index>();
}

bool has(const Matrix& array, std::initializer_list<int64_t> shape) {
  return is(array.dimensions(), shape) && array.element_count() > 0;
}

ffi::Error add_gram(Matrix total, Matrix rows, MatrixResult sum, int64_t instructions) {
  const Index count = sides(rows).first, size = sides(rows).second;
  const auto run = [&](const auto& kernels, auto* to, const auto* before, const auto* numbers) {
    if (to != before) std::copy_n(before, size * size, to);
    kernels.add_gram(numbers, count, size, to);
  };
  return with_matrices(instructions, has(total, {size, size}) && has(*sum, {size, size}), run, *sum, total,
                       rows);
}

ffi::Error row_products(Matrix left, Matrix right, MatrixResult products, int64_t instructions) {
  const Index rows = sides(left).first, length = sides(left).second, columns = sides(right).first;
  const auto run = [&](const auto& kernels, auto* to, const auto* first, const auto* second) {
    kernels.row_products(first, rows, second, columns, length, to);
  };
  return with_matrices(instructions, has(right, {columns, length}) && has(*products, {rows, columns}), run,
                       *products, left, right);
}

ffi::Error cholesky(Matrix matrix, Matrix shifts, MatrixResult factor, int64_t instructions) {
  const Index size = sides(matrix).first;
  const auto run = [&](const auto& kernels, auto* to, const auto* numbers, const auto* diagonal) {
    kernels.cholesky(numbers, diagonal, size, to);
  };
  return with_matrices(instructions,
                       has(matrix, {size, size}) && has(shifts, {size}) && has(*factor, {size, size}), run,
                       *factor, matrix, shifts);
}

ffi::Error solve(Matrix factor, Matrix b, MatrixResult x, int64_t instructions) {
  const Index size = sides(factor).first;
  const auto run = [&](const auto& kernels, auto* to, const auto* numbers, const auto* right) {
    kernels.solve(numbers, right, size, to);
  };
  return with_matrices(instructions, has(factor, {size, size}) && has(b, {size}) && has(*x, {size}), run, *x,
                       factor, b);
}

auto two_matrices() {
  return ffi::Ffi::Bind().Arg<Matrix>().Arg<Matrix>().Ret<Matrix>().Attr<int64_t>("instructions");
}

auto two_inputs() { return ffi::Ffi::Bind().Arg<Input>().Arg<Input>(); }

auto with_winners() { return two_inputs().Arg<Bytes>().Ret<Input>().Attrs<Geometry>(); }

auto five_inputs() { return two_inputs().Arg<Input>().Arg<Input>().Arg<Input>(); }

}  // namespace

uint32_t* scratch(Slot slot, Index words) {
  struct alignas(64) Line {
    std::array<uint32_t, 16> words;
  };
  struct Space {
    std::unique_ptr<Line[]> lines;
    Index count = 0;
  };
#if defined(__SANITIZE_ADDRESS__)
  constexpr bool kIsExact = true;  // Room that is left from a larger call would hide an overrun.
#else
  constexpr bool kIsExact = false;
#endif
  thread_local std::array<Space, 4> spaces;
  Space& space = spaces.at(static_cast<size_t>(slot));
  if (const Index count = std::max<Index>((words + 15) / 16, 1); kIsExact || count > space.count) {
    space = {std::make_unique<Line[]>(count), count};
  }
  return space.lines[0].words.data();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_largest, largest,
                              two_inputs().Ret<Input>().Ret<Bytes>().Attrs<Geometry>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_outputs, outputs, with_winners());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_input_gradient, input_gradient, with_winners());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_kernel_gradient, kernel_gradient, with_winners());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_attention, attention,
                              ffi::Ffi::Bind().Arg<Input>().Ret<Input>().Attr<int64_t>("instructions"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_exact_gelu, gelu,
    ffi::Ffi::Bind().Arg<Input>().Ret<Input>().Attr<int64_t>("instructions").Attr<bool>("slope"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_normalised, normalised,
                              two_inputs().Arg<Input>().Ret<Input>().Ret<Input>().Attrs<Normalising>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_normalised_tangent, tangent,
                              five_inputs().Arg<Input>().Arg<Input>().Ret<Input>().Attrs<Normalising>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_normalised_cotangent, cotangent,
                              five_inputs().Ret<Input>().Ret<Input>().Ret<Input>().Attrs<Normalising>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_add_gram, add_gram, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_row_products, row_products, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_cholesky, cholesky, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_solve, solve, two_matrices());

extern "C" int simplenn_instructions() { return static_cast<int>(best_instructions()); }

extern "C" double simplenn_spin(int instructions, int64_t trips) {
  return can_run(instructions) ? convolutions(instructions).spin(trips) : 0;
}

}  // namespace simplenn
