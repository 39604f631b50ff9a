// The kernels in float32 for AVX-512.
#include <immintrin.h>

#include "kernels.h"

SIMPLENN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma")
namespace simplenn {
namespace {
#include "avx512_vectors.h"
// This is written in terms of all the above.
#include "float32.h"
}  // namespace

const Float32 kAvx512 = kFloat32;
}  // namespace simplenn
SIMPLENN_END_TARGET
