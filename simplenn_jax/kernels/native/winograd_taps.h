// A 3x3 kernel at the points of Winograd's method.
#pragma once

#include "strip.h"
#include "transforms.h"

template <int M>
constexpr Index kPoints = Index{M + 2} * (M + 2);

// A kernel (3, 3, inputs, outputs), or a part of one.
struct Taps {
  const float* numbers;
  Index inputs, outputs;
  Index input = outputs, tap = inputs * outputs;  // The numbers from one to the next.

  // At most so many inputs and outputs, from these on.
  [[nodiscard]] Taps part(Index first_input, Index most_inputs, Index first_output,
                          Index most_outputs) const {
    return {numbers + first_input * input + first_output, std::min(most_inputs, inputs - first_input),
            std::min(most_outputs, outputs - first_output), input, tap};
  }
};

// The kernel of the input's gradient: its taps in reverse, and its inputs and outputs exchanged.
inline Taps reversed(const Taps k) {
  float* turned = floats(Slot::kOwn, 9 * k.inputs * k.outputs);
  for (Index tap = 0; tap < 9; tap++) {
    for (Index input = 0; input < k.inputs; input += kLanes) {
      for (Index output = 0; output < k.outputs; output += kLanes) {
        const float* from = k.numbers + tap * k.tap + input * k.input + output;
        for (Index i = 0; i < kLanes; i++) foresee(from, (kLanes + i) * k.input);
        copy_transposed(from, k.input, k.inputs - input,
                        turned + ((8 - tap) * k.outputs + output) * k.inputs + input, k.inputs,
                        k.outputs - output);
      }
    }
  }
  return {turned, k.outputs, k.inputs};
}

// A further row at each point keeps the points in different sets of the cache.
template <int M>
Index transformed_words(Index inputs, Index outputs) {
  return kPoints<M> * (inputs / kDepth + 1) * ceiling(outputs, kLanes) * kLanes;
}

// A panel is (points, inputs / kDepth + 1, outputs in whole vectors).
template <int M>
__attribute__((noinline)) void transform_panel(const Taps k, uint32_t* panel) {
  const Index width = ceiling(k.outputs, kLanes) * kLanes, point = (k.inputs / kDepth + 1) * width;
  for (Index input = 0; input < k.inputs; input++) {
    for (Index lane = 0; lane < width; lane += kLanes) {
      const float* from = k.numbers + input * k.input + lane;
      uint32_t* to = panel + input / kDepth * width + lane;
      transform<FromTaps<M>, 3>(
          [&](int i, int j) SIMPLENN_INLINED {
            foresee(from + (3 * i + j) * k.tap, 4 * k.input);
            return load(from + (3 * i + j) * k.tap, k.outputs - lane);
          },
          [&](int i, int j, Floats value)
              SIMPLENN_INLINED { store_beside(to + (i * (M + 2) + j) * point, value, input % kDepth); });
    }
  }
}

template <int M>
void transform_kernel(const Taps k, uint32_t* packed) {
  for_panels(k.outputs, [&](Index first, Index vectors) {
    transform_panel<M>(k.part(0, k.inputs, first, vectors * kLanes),
                       packed + transformed_words<M>(k.inputs, first));
  });
}
