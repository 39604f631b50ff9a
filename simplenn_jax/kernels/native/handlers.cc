// XLA's entry points. Each checks its shapes and the processor, and then calls one instruction set's kernel.
#include <memory>

#include "block_handler.h"
#include "convolution_handlers.h"
#include "layer_handlers.h"
#include "matrix_handlers.h"
#include "vector_handlers.h"

namespace simplenn {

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
  thread_local std::array<Space, static_cast<size_t>(Slot::kOwn) + 1> spaces;
  Space& space = spaces.at(static_cast<size_t>(slot));
  if (const Index count = std::max<Index>((words + 15) / 16, 1); kIsExact || count > space.count) {
    space = {std::make_unique<Line[]>(count), count};
  }
  return space.lines[0].words.data();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_largest, largest,
    two_inputs().Arg<Input>().OptionalArg<Packed>().Ret<Input>().Ret<Bytes>().Attrs<Geometry>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_outputs, outputs,
    two_inputs().Arg<Input>().Arg<Bytes>().OptionalArg<Packed>().Ret<Input>().Attrs<Geometry>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_input_gradient, input_gradient,
                              two_inputs().Arg<Bytes>().OptionalArg<Packed>().Ret<Input>().Attrs<Geometry>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_kernel_gradient, kernel_gradient,
                              two_inputs().Arg<Bytes>().Ret<Input>().Ret<Input>().Attrs<Geometry>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_packed, packed,
    ffi::Ffi::Bind().Arg<Input>().Ret<Packed>().Attr<ffi::Span<const int64_t>>("call"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_block, block,
                              five_inputs()
                                  .OptionalArg<Input>()
                                  .OptionalArg<Input>()
                                  .Ret<Input>()
                                  .Ret<Input>()
                                  .Ret<Bytes>()
                                  .Ret<Input>()
                                  .Ret<Input>()
                                  .Attrs<Slicing>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_attention, attention,
                              ffi::Ffi::Bind().Arg<Input>().Ret<Input>().Attr<int64_t>("instructions"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_exact_gelu, gelu,
    ffi::Ffi::Bind().Arg<Input>().Ret<Input>().Attr<int64_t>("instructions").Attr<bool>("slope"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_normalised, normalised,
    two_inputs().Arg<Input>().Ret<Input>().Ret<Input>().Ret<Input>().Attrs<Normalising>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_normalised_by, normalised_by,
                              five_inputs().Ret<Input>().Attrs<Normalising>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_normalised_tangent, tangent,
    five_inputs().Arg<Input>().Arg<Input>().Arg<Input>().Ret<Input>().Attrs<Normalising>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    simplenn_normalised_cotangent, cotangent,
    five_inputs().Arg<Input>().Ret<Input>().Ret<Input>().Ret<Input>().Attrs<Normalising>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_pooled, pooled,
                              ffi::Ffi::Bind().Arg<Input>().Ret<Input>().Ret<Bytes>().Attrs<Windows>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_picked, picked, input_and_winners());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_unpooled, unpooled, input_and_winners());

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_dot, dot,
                              ffi::Ffi::Bind().RemainingArgs().Ret<Input>().Attr<int64_t>("instructions"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_stack_times, stack_times,
                              ffi::Ffi::Bind()
                                  .Arg<Input>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Arg<Input>()
                                  .Ret<Input>()
                                  .Attr<int64_t>("instructions")
                                  .Attr<bool>("turned"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_orthogonalised, orthogonalised,
                              ffi::Ffi::Bind()
                                  .Arg<Input>()
                                  .Ret<Input>()
                                  .Attr<int64_t>("instructions")
                                  .Attr<int64_t>("widest")
                                  .Attr<int64_t>("rounds")
                                  .Attr<ffi::Span<const double>>("quintic"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_add_gram, add_gram, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_row_products, row_products, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_cholesky, cholesky, two_matrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simplenn_solve, solve, two_matrices());

extern "C" int simplenn_instructions() { return static_cast<int>(best_instructions()); }

// The size of the kernel that is packed for a `Call`, or 0 if the call packs none or is refused.
extern "C" int64_t simplenn_packed_words(const Call* call) {
  return call->fault() ? 0 : call->packed_words();
}

extern "C" double simplenn_spin(int instructions, int64_t trips) {
  return can_run(instructions) ? convolutions(instructions).spin(trips) : 0;
}

}  // namespace simplenn
