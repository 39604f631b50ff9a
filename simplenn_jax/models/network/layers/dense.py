"""The fully connected layer."""

import dataclasses
import math
from typing import Any

from jax import Array

from simplenn_jax.base.errors import check_int
from simplenn_jax.kernels.linear import product
from simplenn_jax.models.network.layer import Shape, WeightedLayer, Weights, he_normal


@dataclasses.dataclass(frozen=True)
class Dense(WeightedLayer, kind="dense"):
    """`units` outputs, with a bias. The kernel is (in, out), and images are flattened as NHWC."""

    units: int

    def __post_init__(self) -> None:
        check_int("units", self.units)

    def output_shape(self, shape: Shape) -> Shape:
        return (self.units,)

    def flops(self, shape: Shape) -> int:
        return 2 * math.prod(shape) * self.units

    def init(self, key: Array, shape: Shape, dtype: Any) -> Weights:
        return he_normal(key, (math.prod(shape), self.units), dtype)

    def product(self, weights: Weights, x: Array) -> Array:
        kernel, bias = weights
        return product(x.reshape(x.shape[0], len(kernel)), kernel) + bias[None]

    def kronecker_inputs(self, x: Array) -> Array:
        return x.reshape(len(x), 1, -1)
