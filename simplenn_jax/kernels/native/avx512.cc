// The kernels in float32 for AVX-512.
#include <immintrin.h>

#include "kernels.h"

SIMPLENN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma")
namespace simplenn {
namespace {
#include "avx512_vectors.h"
#include "exact_product.h"
// These are written in terms of the two above.
#include "convolution.h"
#include "matrices.h"
#include "normalisation.h"
}  // namespace

const Convolutions kAvx512Convolutions = kConvolutions;
const BothMatrices kAvx512Matrices = {kMatrices<float>, kMatrices<double>};
const Normalisations kAvx512Normalisations = kNormalisations;
}  // namespace simplenn
SIMPLENN_END_TARGET
