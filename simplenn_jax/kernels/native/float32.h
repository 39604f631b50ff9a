// Everything that an instruction set does in float32, written in terms of its vectors.
#pragma once

#include "exact_product.h"
// These are written in terms of that product.
#include "convolution.h"
#include "matrices.h"
#include "normalisation.h"
#include "orthogonal.h"
#include "pooling.h"

constexpr Float32 kFloat32 = {
    .convolutions = kConvolutions,
    .layers = {normalise, tangent, cotangent, pool, unpool, exact_gelu},
    .vectors = {dot, times_vectors, combined_rows, orthogonalise},
    .matrices = {kMatrices<float>, kMatrices<double>},
};
