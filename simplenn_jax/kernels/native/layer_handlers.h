// The handlers of the layers that are no convolutions.
#pragma once

#include "handling.h"

namespace simplenn {

struct Normalising {
  int64_t instructions;
  float epsilon;
  int64_t activation;
  bool fixed;
};

struct Windows {
  int64_t instructions, size, stride, padding;
};

}  // namespace simplenn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(simplenn::Normalising, StructMember<int64_t>("instructions"),
                                      StructMember<float>("epsilon"), StructMember<int64_t>("activation"),
                                      StructMember<bool>("fixed"));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(simplenn::Windows, StructMember<int64_t>("instructions"),
                                      StructMember<int64_t>("size"), StructMember<int64_t>("stride"),
                                      StructMember<int64_t>("padding"));

namespace simplenn {

inline ffi::Error attention(Input x, Result y, int64_t instructions) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  const Shape shape = y->dimensions();
  if (!is_filled(shape, 4)) return refusal("an empty array, or its rank");
  const Attention a = {shape[0], shape[1], shape[2], shape[3]};
  if (!is(x.dimensions(), {a.images, a.tokens, 3, a.heads, a.size})) return refusal("the outputs' shape");
  const Convolutions& kernels = convolutions(instructions);
  if (a.size % kernels.depth != 0) return refusal("an odd number of channels");
  return with_memory([&] { kernels.attend(a, x.typed_data(), y->typed_data()); });
}

// What every handler of a normalisation has.
struct Normalised {
  Input x, scale, bias, means, variances;
};

// Calls run(the kernels, the normalisation), if `images` are shaped like x and `vectors` like the scale.
template <typename Run>
ffi::Error normalise(const Normalising& how, const Normalised& arrays, std::initializer_list<Shape> images,
                     std::initializer_list<Shape> vectors, Run run) {
  if (!can_run(how.instructions)) return refusal("the processor lacks its instructions");
  if (how.activation < 0 || how.activation > static_cast<int64_t>(Activation::kGelu))
    return refusal("the activation");
  const Shape shape = arrays.x.dimensions();
  if (!is_filled(shape, 3)) return refusal("an empty array, or its rank");
  const Normalisation n = {
      .groups = shape[0],
      .rows = shape[1],
      .channels = shape[2],
      .epsilon = how.epsilon,
      .activation = static_cast<Activation>(how.activation),
      .x = arrays.x.typed_data(),
      .scale = arrays.scale.typed_data(),
      .bias = arrays.bias.typed_data(),
      .means = arrays.means.typed_data(),
      .variances = arrays.variances.typed_data(),
      .is_fixed = how.fixed,
  };
  const auto is_vector = [&](Shape other) { return is(other, {n.channels}); };
  const auto is_like_x = [&](Shape other) { return is(other, {n.groups, n.rows, n.channels}); };
  const bool fits = is_vector(arrays.scale.dimensions()) && is_vector(arrays.bias.dimensions()) &&
                    is(arrays.means.dimensions(), {n.groups, n.channels}) &&
                    is(arrays.variances.dimensions(), {n.groups, n.channels}) &&
                    std::all_of(images.begin(), images.end(), is_like_x) &&
                    std::all_of(vectors.begin(), vectors.end(), is_vector);
  if (!fits) return refusal("shapes that differ from those of x");
  return with_memory([&] { run(in_float32(how.instructions).layers, n); });
}

inline ffi::Error normalised(Input x, Input scale, Input bias, Result y, Result means, Result variances,
                             Normalising how) {
  if (how.fixed) return refusal("fixed statistics that are not given");
  return normalise(
      how, {x, scale, bias, *means, *variances}, {y->dimensions()}, {},
      [&](const Layers& kernels, const Normalisation& n) { kernels.normalise(n, y->typed_data()); });
}

inline ffi::Error normalised_by(Input x, Input scale, Input bias, Input means, Input variances, Result y,
                                Normalising how) {
  if (!how.fixed) return refusal("given statistics that are not fixed");
  return normalise(
      how, {x, scale, bias, means, variances}, {y->dimensions()}, {},
      [&](const Layers& kernels, const Normalisation& n) { kernels.normalise(n, y->typed_data()); });
}

inline ffi::Error tangent(Input x, Input scale, Input bias, Input means, Input variances, Input dx,
                          Input dscale, Input dbias, Result dy, Normalising how) {
  return normalise(
      how, {x, scale, bias, means, variances}, {dx.dimensions(), dy->dimensions()},
      {dscale.dimensions(), dbias.dimensions()}, [&](const Layers& kernels, const Normalisation& n) {
        kernels.tangent(n, dx.typed_data(), dscale.typed_data(), dbias.typed_data(), dy->typed_data());
      });
}

inline ffi::Error cotangent(Input x, Input scale, Input bias, Input means, Input variances, Input dy,
                            Result dx, Result dscale, Result dbias, Normalising how) {
  return normalise(
      how, {x, scale, bias, means, variances}, {dy.dimensions(), dx->dimensions()},
      {dscale->dimensions(), dbias->dimensions()}, [&](const Layers& kernels, const Normalisation& n) {
        kernels.cotangent(n, dy.typed_data(), dx->typed_data(), dscale->typed_data(), dbias->typed_data());
      });
}

// Calls run(the kernels, the pooling), if the arrays belong together.
template <typename Run>
ffi::Error with_windows(const Windows& w, Shape x, Shape y, Shape winners, Run run) {
  if (!can_run(w.instructions)) return refusal("the processor lacks its instructions");
  if (w.size < 1 || w.size > kWidestPool || w.stride < 1 || w.padding < 0 || w.padding >= w.size)
    return refusal("the geometry");
  if (!is_filled(x, 4) || !is_filled(y, 4)) return refusal("an empty array, or its rank");
  const Index rows = windows_in(x[1], w.size, w.stride, w.padding);
  const Index columns = windows_in(x[2], w.size, w.stride, w.padding);
  if (!is(y, {x[0], rows, columns, x[3]})) return refusal("the outputs' shape");
  if (!is(winners, {x[0], rows, columns, x[3]})) return refusal("the winners' shape");
  run(in_float32(w.instructions).layers,
      Pooling{x[0], x[1], x[2], x[3], rows, columns, w.size, w.stride, w.padding});
  return ffi::Error::Success();
}

inline ffi::Error pooled(Input x, Result y, ffi::Result<Bytes> winners, Windows w) {
  return with_windows(w, x.dimensions(), y->dimensions(), winners->dimensions(),
                      [&](const Layers& kernels, const Pooling& p) {
                        kernels.pool(p, x.typed_data(),
                                     {.values = y->typed_data(), .found = winners->typed_data()});
                      });
}

inline ffi::Error picked(Input x, Bytes winners, Result y, Windows w) {
  return with_windows(
      w, x.dimensions(), y->dimensions(), winners.dimensions(), [&](const Layers& kernels, const Pooling& p) {
        kernels.pool(p, x.typed_data(), {.values = y->typed_data(), .given = winners.typed_data()});
      });
}

inline ffi::Error unpooled(Input dy, Bytes winners, Result dx, Windows w) {
  return with_windows(w, dx->dimensions(), dy.dimensions(), winners.dimensions(),
                      [&](const Layers& kernels, const Pooling& p) {
                        kernels.unpool(p, dy.typed_data(), winners.typed_data(), dx->typed_data());
                      });
}

inline ffi::Error gelu(Input x, Result y, int64_t instructions, bool slope) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  if (x.element_count() != y->element_count()) return refusal("the outputs' shape");
  in_float32(instructions)
      .layers.exact_gelu(x.typed_data(), static_cast<Index>(x.element_count()), slope, y->typed_data());
  return ffi::Error::Success();
}

inline auto input_and_winners() {
  return ffi::Ffi::Bind().Arg<Input>().Arg<Bytes>().Ret<Input>().Attrs<Windows>();
}

inline auto five_inputs() { return two_inputs().Arg<Input>().Arg<Input>().Arg<Input>(); }

}  // namespace simplenn
