// The handlers of vectors.h and orthogonal.h.
#pragma once

#include "handling.h"

namespace simplenn {

// The arrays are those of one side, and then those of the other.
inline ffi::Error dot(ffi::RemainingArgs arrays, Result sum, int64_t instructions) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  if (arrays.size() % 2 != 0 || sum->element_count() != 1) return refusal("the number of arrays");
  const size_t pairs = arrays.size() / 2;
  double total = 0;
  for (size_t i = 0; i < pairs; i++) {
    const auto left = arrays.get<Input>(i), right = arrays.get<Input>(pairs + i);
    if (left.has_error() || right.has_error() || left->element_count() != right->element_count())
      return refusal("arrays that do not belong together");
    const auto count = static_cast<Index>(left->element_count());
    total += in_float32(instructions).vectors.dot(left->typed_data(), right->typed_data(), count);
  }
  *sum->typed_data() = static_cast<float>(total);
  return ffi::Error::Success();
}

// Each matrix of one of the stacks times its vector; or if `turned`, its transpose times that.
inline ffi::Error stack_times(Input stacks, ffi::BufferR0<ffi::S32> which, Input vectors, Result y,
                              int64_t instructions, bool turned) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  const Shape shape = stacks.dimensions();
  if (!is_filled(shape, 4)) return refusal("an empty array, or its rank");
  const Index number = *which.typed_data();
  if (number < 0 || number >= shape[0]) return refusal("a stack that is not there");
  const Stack stack = {shape[1], shape[2], shape[3],
                       stacks.typed_data() + number * shape[1] * shape[2] * shape[3]};
  if (!is(vectors.dimensions(), {stack.matrices, turned ? stack.rows : stack.length}) ||
      !is(y->dimensions(), {stack.matrices, turned ? stack.length : stack.rows}))
    return refusal("arrays that do not belong together");
  const Vectors& kernels = in_float32(instructions).vectors;
  (turned ? kernels.combined_rows : kernels.times_vectors)(stack, vectors.typed_data(), y->typed_data());
  return ffi::Error::Success();
}

inline ffi::Error orthogonalised(Input x, Result y, int64_t instructions, int64_t widest, int64_t rounds,
                                 ffi::Span<const double> quintic) {
  if (!can_run(instructions)) return refusal("the processor lacks its instructions");
  const Shape shape = x.dimensions();
  if (!is_filled(shape, 2)) return refusal("an empty array, or its rank");
  if (!is(y->dimensions(), {shape[0], shape[1]})) return refusal("the outputs' shape");
  if (widest < 1 || rounds < 1 || quintic.size() != 3) return refusal("the rounds' constants");
  Orthogonalising how = {shape[0], shape[1], widest, rounds, {}};
  std::copy(quintic.begin(), quintic.end(), how.quintic.begin());
  return with_memory([&] {
    in_float32(instructions)
        .vectors.orthogonalise(how, convolutions(instructions), x.typed_data(), y->typed_data());
  });
}

}  // namespace simplenn
