// The innermost product in float32, where a word is one number.
#pragma once

constexpr Index kDepth = 1;

SIMPLENN_INLINE Floats add_product(Floats sum, Words left, Words right) {
  return multiply_add((Floats)left, (Floats)right, sum);
}

SIMPLENN_INLINE Words in_order(const Floats (&numbers)[kDepth]) { return (Words)numbers[0]; }

SIMPLENN_INLINE Words side_by_side(const Floats (&numbers)[kDepth]) { return (Words)numbers[0]; }

SIMPLENN_INLINE void store_in_order(uint32_t* to, Floats numbers) { store(to, numbers, kLanes); }
