// The activations, and the exponential that attention shares with them.
#pragma once

#include "tiles.h"

// 2^x, to float32's precision, for x within 60 of 0. Beyond that it stays at the bound.
SIMPLENN_INLINE Floats power_of_two(Floats x) {
  constexpr float kBound = 60,
                  kRounder = 12582912;  // Adding 1.5 * 2^23 leaves the nearest integer in the last bits.
  x = x > kBound ? repeated(kBound) : x;
  x = x < -kBound ? repeated(-kBound) : x;
  const Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
  Floats sum = repeated(1.5403530e-4F);  // Taylor's series, whose coefficients are ln(2)^k / k!.
  SIMPLENN_UNROLL
  for (const float coefficient :
       {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 0.24022651F, 0.69314718F, 1.0F}) {
    sum = multiply_add(sum, rest, repeated(coefficient));
  }
  return (Floats)((Words)sum + ((Words)shifted << 23));
}

// GELU is x times this, in the form with tanh: the logistic function of x (kGeluLinear + kGeluCubic x^2).
constexpr float kGeluLinear = 1.59576912F, kGeluCubic = kGeluLinear * 0.044715F;

SIMPLENN_INLINE Floats gelu_gate(Floats x) {
  constexpr float kToBaseTwo = -1.44269504F;
  return 1 / (1 + power_of_two(x * (kToBaseTwo * kGeluLinear + kToBaseTwo * kGeluCubic * (x * x))));
}

SIMPLENN_INLINE Floats activated(Activation activation, Floats x) {
  if (activation == Activation::kGelu) return x * gelu_gate(x);
  return activation == Activation::kRelu ? (x <= 0 ? Floats{} : x) : x;  // A NaN gets through.
}

// `change` times the activation's slope at x.
SIMPLENN_INLINE Floats times_slope(Activation activation, Floats x, Floats change) {
  if (activation == Activation::kGelu) {
    const Floats gate = gelu_gate(x);
    return change * (gate + gate * (1 - gate) * x * (kGeluLinear + 3 * kGeluCubic * (x * x)));
  }
  return activation == Activation::kRelu ? (x <= 0 ? Floats{} : change) : change;
}

// The exact GELU, or its slope. The tail of the normal distribution is
// Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
SIMPLENN_INLINE Floats gelu_or_slope(Floats x, bool gives_slope) {
  const Floats size = x < 0 ? -x : x, t = 1 / (1 + 0.2316419F * size), exponent = -0.72134752F * (x * x);
  const Floats density = exponent < -60 ? Floats{} : 0.39894228F * power_of_two(exponent);
  Floats sum = repeated(1.330274429F);
  SIMPLENN_UNROLL
  for (const float coefficient : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    sum = multiply_add(sum, t, repeated(coefficient));
  }
  const Floats tail = density * t * sum, share = x < 0 ? tail : 1 - tail;
  return gives_slope ? multiply_add(x, density, share) : x * share;
}

// `y` may be `x`. One vector's operations form a long chain, so several go side by side.
inline void exact_gelu(const float* x, Index count, bool gives_slope, float* y) {
  constexpr int kAtOnce = 4;
  Index i = 0;
  for (; i + kAtOnce * kLanes <= count; i += kAtOnce * kLanes) {
    Floats values[kAtOnce];
    SIMPLENN_UNROLL
    for (int k = 0; k < kAtOnce; k++) {
      foresee(x + i + k * kLanes, 64 * kLanes);
      values[k] = gelu_or_slope(load(x + i + k * kLanes, kLanes), gives_slope);
    }
    SIMPLENN_UNROLL
    for (int k = 0; k < kAtOnce; k++) store(y + i + k * kLanes, values[k], kLanes);
  }
  for (; i < count; i += kLanes) store(y + i, gelu_or_slope(load(x + i, count - i), gives_slope), count - i);
}
