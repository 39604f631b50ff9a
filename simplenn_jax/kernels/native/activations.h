// The activations that batch normalisation takes over, and the exponential that attention shares.
#pragma once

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
