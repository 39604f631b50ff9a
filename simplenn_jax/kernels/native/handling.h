// What all handlers share: the choice of an instruction set, and the checks of shapes.
#pragma once

#include <new>
#include <optional>
#include <string_view>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace simplenn {

namespace ffi = xla::ffi;
using Input = ffi::Buffer<ffi::F32>;
using Result = ffi::ResultBuffer<ffi::F32>;
using Bytes = ffi::Buffer<ffi::S8>;
using Shape = ffi::Span<const int64_t>;

// Each includes those before it. compiled.py has their names.
enum class Instructions : uint8_t { kNone, kAvx2, kAvx512, kBfloat16 };

inline Instructions best_instructions() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Instructions::kNone;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (!wide) return Instructions::kAvx2;
  return __builtin_cpu_supports("avx512bf16") ? Instructions::kBfloat16 : Instructions::kAvx512;
}

inline bool can_run(int64_t instructions) {
  return instructions > 0 && instructions <= static_cast<int64_t>(best_instructions());
}

inline const Float32& in_float32(int64_t instructions) {
  return instructions == static_cast<int64_t>(Instructions::kAvx2) ? kAvx2 : kAvx512;
}

inline const Convolutions& convolutions(int64_t instructions) {
  const bool rounds = instructions == static_cast<int64_t>(Instructions::kBfloat16);
  return rounds ? kBfloat16Convolutions : in_float32(instructions).convolutions;
}

inline bool is(Shape shape, std::initializer_list<int64_t> wanted) {
  return std::equal(shape.begin(), shape.end(), wanted.begin(), wanted.end());
}

inline bool is_filled(Shape shape, size_t rank) {
  return shape.size() == rank &&
         std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size > 0; });
}

inline Index windows_in(Index length, Index size, Index stride, Index padding) {
  const Index room = length + 2 * padding - size;
  return room < 0 ? 0 : room / stride + 1;
}

inline ffi::Error refusal(std::string_view cause) {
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

inline auto two_inputs() { return ffi::Ffi::Bind().Arg<Input>().Arg<Input>(); }

}  // namespace simplenn
