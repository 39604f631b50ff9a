// The handlers of convolution.h.
#pragma once

#include "handling.h"

namespace simplenn {

struct Geometry {
  int64_t instructions, stride, padding, pool;
  bool rectified;
};

}  // namespace simplenn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(simplenn::Geometry, StructMember<int64_t>("instructions"),
                                      StructMember<int64_t>("stride"), StructMember<int64_t>("padding"),
                                      StructMember<int64_t>("pool"), StructMember<bool>("rectified"));

namespace simplenn {

using Packed = ffi::Buffer<ffi::U32>;

// All that the packing of a kernel depends on. kernels/packing.py lists these numbers in the same order.
struct Call {
  int64_t instructions, purpose;
  int64_t images, height, width, inputs, outputs, size, stride, padding, pool;

  [[nodiscard]] Convolution convolution() const {
    const auto count = [&](Index length) { return windows_in(length, size, stride, padding) / pool; };
    return {images, height, width, inputs, count(height), count(width), outputs, size, stride, padding, pool};
  }

  // Why the call is refused, if it is.
  [[nodiscard]] const char* fault() const {
    if (!can_run(instructions)) return "the processor lacks its instructions";
    if (purpose < 0 || purpose > static_cast<int64_t>(Purpose::kInputGradient)) return "the purpose";
    if (stride < 1 || padding < 0 || pool < 1 || pool > kWidestPool) return "the geometry";
    const Convolution c = convolution();
    if (std::min({images, height, width, inputs, outputs, size, c.rows, c.columns}) < 1)
      return "an empty array";
    const int depth = convolutions(instructions).depth;
    if (inputs % depth != 0 || outputs % depth != 0) return "an odd number of channels";
    return nullptr;
  }

  [[nodiscard]] Index packed_words() const {
    return convolutions(instructions).packed_words(convolution(), static_cast<Purpose>(purpose));
  }

  void pack(const float* kernel, uint32_t* words) const {
    convolutions(instructions).pack(convolution(), static_cast<Purpose>(purpose), kernel, words);
  }

  // The kernel in the form that this call reads, which lasts until the next call.
  [[nodiscard]] const uint32_t* packed(const float* kernel) const {
    if (packed_words() == 0) return reinterpret_cast<const uint32_t*>(kernel);
    uint32_t* words = scratch(Slot::kRight, packed_words());
    pack(kernel, words);
    return words;
  }
};

// A bias and the winners may be empty.
struct Shapes {
  Shape x, kernel, bias, y, winners;
};

// Calls run(the kernels, the call), if the arrays belong together.
template <typename Run>
ffi::Error convolve(const Geometry& g, Purpose purpose, const Shapes& shapes, Run run) {
  const auto& [x, kernel, bias, y, winners] = shapes;
  if (x.size() != 4 || kernel.size() != 4) return refusal("an array's rank");
  const auto number = static_cast<int64_t>(purpose);
  const Call call = {g.instructions, number,    x[0],     x[1],      x[2],  x[3],
                     kernel[3],      kernel[0], g.stride, g.padding, g.pool};
  if (const char* cause = call.fault()) return refusal(cause);
  const Convolution c = call.convolution();
  if (!is(kernel, {c.size, c.size, c.inputs, c.outputs})) return refusal("the kernel's shape");
  if (!is(bias, {0}) && !is(bias, {c.outputs})) return refusal("the bias's shape");
  if (!is(y, {c.images, c.rows, c.columns, c.outputs})) return refusal("the outputs' shape");
  const bool needs_winners = c.pool > 1 && purpose != Purpose::kLargest;
  if (!is(winners, {c.images, c.rows, c.columns, c.outputs}) && (needs_winners || !is(winners, {0})))
    return refusal("the winners' shape");
  return run(convolutions(g.instructions), call);
}

// Likewise, and calls run(the kernels, the convolution, the packed kernel). It packs one if none is given.
template <typename Run>
ffi::Error convolve_packed(const Geometry& g, Purpose purpose, const Shapes& shapes, const Input& kernel,
                           const std::optional<Packed>& given, Run run) {
  return convolve(g, purpose, shapes, [&](const Convolutions& kernels, const Call& call) {
    if (given && (call.packed_words() == 0 || !is(given->dimensions(), {call.packed_words()})))
      return refusal("the packed kernel's size");
    return with_memory([&] {
      run(kernels, call.convolution(), given ? given->typed_data() : call.packed(kernel.typed_data()));
    });
  });
}

template <typename Buffer>
auto* unless_empty(const Buffer& buffer) {
  return buffer.element_count() > 0 ? buffer.typed_data() : nullptr;
}

inline ffi::Error largest(Input x, Input kernel, Input bias, std::optional<Packed> packed, Result y,
                          ffi::Result<Bytes> winners, Geometry g) {
  const Shapes shapes = {x.dimensions(), kernel.dimensions(), bias.dimensions(), y->dimensions(),
                         winners->dimensions()};
  const Outputs to = {y->typed_data(), unless_empty(bias), nullptr, unless_empty(*winners), g.rectified};
  return convolve_packed(g, Purpose::kLargest, shapes, kernel, packed,
                         [&](const Convolutions& kernels, const Convolution& c, const uint32_t* words) {
                           kernels.outputs(c, x.typed_data(), words, to);
                         });
}

inline ffi::Error outputs(Input x, Input kernel, Input bias, Bytes winners, std::optional<Packed> packed,
                          Result y, Geometry g) {
  const Shapes shapes = {x.dimensions(), kernel.dimensions(), bias.dimensions(), y->dimensions(),
                         winners.dimensions()};
  const Outputs to = {y->typed_data(), unless_empty(bias), unless_empty(winners), nullptr, false};
  return convolve_packed(g, Purpose::kOutputs, shapes, kernel, packed,
                         [&](const Convolutions& kernels, const Convolution& c, const uint32_t* words) {
                           kernels.outputs(c, x.typed_data(), words, to);
                         });
}

inline ffi::Error input_gradient(Input dy, Input kernel, Bytes winners, std::optional<Packed> packed,
                                 Result dx, Geometry g) {
  constexpr std::array<int64_t, 1> kNoBias = {0};
  const Shapes shapes = {dx->dimensions(), kernel.dimensions(), Shape(kNoBias.data(), 1), dy.dimensions(),
                         winners.dimensions()};
  return convolve_packed(g, Purpose::kInputGradient, shapes, kernel, packed,
                         [&](const Convolutions& kernels, const Convolution& c, const uint32_t* words) {
                           kernels.input_gradient(c, dy.typed_data(), words, unless_empty(winners),
                                                  dx->typed_data());
                         });
}

inline ffi::Error kernel_gradient(Input x, Input dy, Bytes winners, Result dkernel, Result dbias,
                                  Geometry g) {
  const Shapes shapes = {x.dimensions(), dkernel->dimensions(), dbias->dimensions(), dy.dimensions(),
                         winners.dimensions()};
  return convolve(g, Purpose::kOutputs, shapes, [&](const Convolutions& kernels, const Call& call) {
    return with_memory([&] {
      kernels.kernel_gradient(call.convolution(), x.typed_data(), dy.typed_data(), unless_empty(winners),
                              dkernel->typed_data(), unless_empty(*dbias));
    });
  });
}

inline ffi::Error packed(Input kernel, ffi::Result<Packed> words, Shape numbers) {
  Call call = {};
  if (numbers.size() * sizeof(int64_t) != sizeof(call)) return refusal("the description of the call");
  std::memcpy(&call, numbers.begin(), sizeof(call));
  if (const char* cause = call.fault()) return refusal(cause);
  if (!is(kernel.dimensions(), {call.size, call.size, call.inputs, call.outputs}))
    return refusal("the kernel's shape");
  if (call.packed_words() == 0 || !is(words->dimensions(), {call.packed_words()}))
    return refusal("the packed kernel's size");
  return with_memory([&] { call.pack(kernel.typed_data(), words->typed_data()); });
}

}  // namespace simplenn
