"""Normalisation within one instance."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real
from simplenn_jax.kernels.linear import scaled_and_shifted
from simplenn_jax.models.network.layer import Layer, Pass, PyTree, Shape, WeightedLayer, Weights, image_shape


def _neighbour_mean(x: Array, size: int, axis: int) -> Array:
    widths = [((size - 1) // 2, size // 2) if a == axis else (0, 0) for a in range(x.ndim)]
    padded = jnp.pad(x, widths)
    views = [lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(size)]
    return sum(views[1:], views[0]) / size


@dataclasses.dataclass(frozen=True)
class LocalResponseNorm(Layer, kind="lrn"):
    """x / (k + alpha * m)^beta, where m is the mean of x^2 over a neighbourhood padded with zeros.

    The neighbourhood is `size` channels for region "across", and size x size pixels for "within".
    """

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    region: str = "across"

    def __post_init__(self) -> None:
        check_int("size", self.size, most=64)
        check_real("alpha", self.alpha, "[0, inf)")
        check_real("beta", self.beta, "[0, inf)")
        check_real("k", self.k, "(0, inf)")
        check_choice("region", self.region, ("across", "within"))

    def output_shape(self, shape: Shape) -> Shape:
        return image_shape(shape)

    def flops(self, shape: Shape) -> int:
        return math.prod(shape) * (4 + self.size * (1 if self.region == "across" else 2))

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        energy = x * x
        for axis in (3,) if self.region == "across" else (1, 2):
            energy = _neighbour_mean(energy, self.size, axis)
        return x * (self.k + self.alpha * energy) ** -self.beta


@dataclasses.dataclass(frozen=True)
class GroupNorm(WeightedLayer, kind="groupnorm"):
    """Zero mean and unit variance in each of `groups` groups of channels, then a scale and bias a channel."""

    groups: int
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_int("groups", self.groups)
        check_real("epsilon", self.epsilon, "(0, inf)")

    def output_shape(self, shape: Shape) -> Shape:
        if shape[-1] % self.groups:
            raise InputError(f"{self.groups} groups do not divide its {shape[-1]} channels")
        return shape

    def flops(self, shape: Shape) -> int:
        return 7 * math.prod(shape)

    def init(self, key: Array, shape: Shape, dtype: Any) -> Weights:
        return Weights(jnp.ones(shape[-1], dtype), jnp.zeros(shape[-1], dtype))

    def apply(self, params: Weights, x: Array, run: Pass) -> Array:
        grouped = x.reshape(x.shape[0], -1, self.groups, x.shape[-1] // self.groups)
        centred = grouped - grouped.mean((1, 3), keepdims=True)
        normal = centred * lax.rsqrt((centred * centred).mean((1, 3), keepdims=True) + self.epsilon)
        return run.visit(self, params, normal.reshape(x.shape))

    def product(self, weights: Weights, x: Array) -> Array:
        scale, bias = (jnp.broadcast_to(leaf, x.shape) for leaf in weights)
        return x * scale + bias


@dataclasses.dataclass(frozen=True)
class LayerNorm(WeightedLayer, kind="layernorm"):
    """Zero mean and unit variance over each pixel's channels, then a scale and a bias per channel."""

    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_real("epsilon", self.epsilon, "(0, inf)")

    def flops(self, shape: Shape) -> int:
        return 7 * math.prod(shape)

    def init(self, key: Array, shape: Shape, dtype: Any) -> Weights:
        return Weights(jnp.ones(shape[-1], dtype), jnp.zeros(shape[-1], dtype))

    def apply(self, params: Weights, x: Array, run: Pass) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        return run.visit(self, params, centred * lax.rsqrt(variance + self.epsilon))

    def product(self, weights: Weights, x: Array) -> Array:
        return scaled_and_shifted(*weights, x)
