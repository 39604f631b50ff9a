// A convolution with its pool, and the normalisation and activation after it, in one call.
//
// It takes a slice of the images at a time, so that what lies between the two stays in the core's cache.
#pragma once

#include "convolution_handlers.h"
#include "layer_handlers.h"

namespace simplenn {

// The slices are equal. Unless the statistics are fixed, each holds whole groups.
struct Slicing {
  Geometry geometry;
  Normalising normalising;
  int64_t slices;
};

}  // namespace simplenn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(simplenn::Slicing, StructMember<simplenn::Geometry>("geometry"),
                                      StructMember<simplenn::Normalising>("normalising"),
                                      StructMember<int64_t>("slices"));

namespace simplenn {

inline bool divides(Index slices, const Convolution& c, const Normalisation& n) {
  const bool is_the_output = n.channels == c.outputs && n.groups * n.rows == c.images * c.rows * c.columns;
  return is_the_output && slices > 0 && c.images % slices == 0 &&
         (n.is_fixed ? n.groups == 1 : n.groups % slices == 0);
}

// `call` and `n` describe all the images.
inline void run_slices(Index slices, Call call, const float* x, const float* kernel, const Outputs& to,
                       const Layers& layers, Normalisation n, float* y) {
  call.images /= slices;
  (n.is_fixed ? n.rows : n.groups) /= slices;
  const Convolution c = call.convolution();
  const Index inputs = c.images * c.height * c.width * c.inputs, outputs = n.groups * n.rows * n.channels;
  const Index statistics = n.is_fixed ? 0 : n.groups * n.channels;
  const uint32_t* packed = call.packed(kernel);
  for (Index i = 0; i < slices; i++) {
    convolutions(call.instructions).outputs(c, x + i * inputs, packed, to.from(i * outputs));
    layers.normalise(n, y + i * outputs);
    n.x += outputs;
    n.means += statistics;
    n.variances += statistics;
  }
}

// z is the convolution's output. If it is empty, it is not kept. Fixed statistics are not measured.
inline ffi::Error block(Input x, Input kernel, Input bias, Input scale, Input shift,
                        std::optional<Input> fixed_means, std::optional<Input> fixed_variances, Result y,
                        Result z, ffi::Result<Bytes> winners, Result means, Result variances, Slicing how) {
  const Geometry& g = how.geometry;
  const Shape images = x.dimensions(), taps = kernel.dimensions();
  if (images.size() != 4 || taps.size() != 4) return refusal("an array's rank");
  if (g.stride < 1 || g.pool < 1 || g.rectified) return refusal("the geometry");
  const auto side = [&](Index length) { return windows_in(length, taps[0], g.stride, g.padding) / g.pool; };
  const std::array<int64_t, 4> pooled = {images[0], side(images[1]), side(images[2]), taps[3]};
  const Shapes shapes = {images, taps, bias.dimensions(), Shape(pooled.data(), 4), winners->dimensions()};

  if (how.normalising.fixed != fixed_variances.has_value()) return refusal("the fixed statistics");
  const Input sums = z->element_count() > 0 ? *z : *y;
  const Normalised arrays = {sums, scale, shift, fixed_means.value_or(*means),
                             fixed_variances.value_or(*variances)};
  const Outputs to = {sums.typed_data(), unless_empty(bias), nullptr, unless_empty(*winners), false};
  return convolve(g, Purpose::kLargest, shapes, [&](const Convolutions&, const Call& call) {
    bool fits = true;
    const auto run = [&](const Layers& layers, const Normalisation& n) {
      fits = divides(how.slices, call.convolution(), n);
      if (fits)
        run_slices(how.slices, call, x.typed_data(), kernel.typed_data(), to, layers, n, y->typed_data());
    };
    const ffi::Error error = normalise(how.normalising, arrays, {y->dimensions()}, {}, run);
    return fits ? error : refusal("a normalisation that does not fit the slices");
  });
}

}  // namespace simplenn
