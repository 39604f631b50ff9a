"""The linear operations that discovery finds. Each takes (a weight, a bias) as the user holds them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.trees import PyTree, Shape
from simplenn_jax.kernels.convolution import convolve, prepared_kernel
from simplenn_jax.kernels.linear import product, scaled_and_shifted, tall_product, transposed_once
from simplenn_jax.kernels.relu import relu
from simplenn_jax.kernels.sliding import Window, convolve_any, patches
from simplenn_jax.kernels.windows import Geometry, padding_and_phiZ, unpooled
from simplenn_jax.models.protocol import Layout, Linear, Role


@dataclasses.dataclass(frozen=True)
class Affine(Linear):
    """x * scale + bias for x of shape (n, positions, features). Without a scale it is the bias alone."""

    kind: ClassVar[str] = "scale"

    def product(self, weights: PyTree, x: Array) -> Array:
        return transposed_once(scaled_and_shifted(weights[0], weights[1], x))

    def roles(self, weights: PyTree) -> Sequence[Role]:
        return ["vector" for weight in weights if weight is not None]


@dataclasses.dataclass(frozen=True)
class _Matrix(Linear):
    layout: Layout

    def roles(self, weights: PyTree) -> Sequence[Role]:
        return [self.layout] if weights[1] is None else [self.layout, "bias"]


def _with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + scaled_and_shifted(None, bias, y)


@dataclasses.dataclass(frozen=True)
class Product(_Matrix):
    """A dense layer, for x of shape (n, positions, fan-in)."""

    kind: ClassVar[str] = "dense"

    def product(self, weights: PyTree, x: Array) -> Array:
        rows, matrix = x.reshape(-1, x.shape[-1]), self.layout.matrix(weights[0])
        y = (tall_product if x.shape[1] > 1 else product)(rows, matrix)
        return transposed_once(_with_bias(y, weights[1]).reshape(*x.shape[:2], -1))

    def kronecker_inputs(self, x: Array) -> Array:
        return x


@dataclasses.dataclass(frozen=True)
class Convolution(_Matrix):
    """For x of shape (n, images per instance, *positions, channels).

    Attributes:
        geometry: Where the window is square, it selects the fast forms, with their padding and pooling.
        image: The shape of one image, on which the fastest form depends.
        hoisted: Whether the kernel is transformed once per pass. All its uses must then be alike.
    """

    kind: ClassVar[str] = "conv"

    window: Window
    groups: int
    geometry: Geometry | None
    image: Shape
    hoisted: bool = False

    def _kernel(self, weight: Array) -> Array:
        kernel = self.layout.matrix(weight).reshape(*self.window.sizes, -1, self.layout.fan_out)
        return prepared_kernel(kernel, self.geometry, self.image) if self.geometry else kernel

    def prepare(self, params: PyTree, shape: Shape) -> PyTree:
        return (self._kernel(params[0]), params[1]) if self.hoisted else params

    def linear(self, weights: PyTree, x: Array, winners: Array | None) -> tuple[Array, Array | None]:
        def merged(array: Array) -> Array:
            return array.reshape(-1, *array.shape[2:])

        def split(array: Array) -> Array:
            return array.reshape(*x.shape[:2], *array.shape[1:])

        kernel, bias = weights[0] if self.hoisted else self._kernel(weights[0]), weights[1]
        if self.geometry is None:
            return split(_with_bias(convolve_any(kernel, merged(x), self.window, self.groups), bias)), None
        bias, winners = None if bias is None else bias.ravel(), None if winners is None else merged(winners)
        y, winners = convolve(kernel, bias, merged(x), winners, self.geometry)
        return split(y), None if winners is None else split(winners)

    def rectified(self, weights: PyTree, x: Array) -> Array:
        """The ReLU of the output."""
        if self.geometry is None:
            return relu(self.linear(weights, x, None)[0])
        fused = dataclasses.replace(self, geometry=self.geometry._replace(rectified=True))
        return fused.linear(weights, x, None)[0]

    @property
    def kronecker_groups(self) -> int:
        return self.groups

    def kronecker_inputs(self, x: Array) -> Array:
        """Groups share one input factor: the patches of each count as further positions."""
        images, width = x.reshape(-1, *x.shape[2:]), math.prod(self.window.sizes) * x.shape[-1] // self.groups
        if self.geometry:
            return padding_and_phiZ(images, *self.geometry[:3]).reshape(len(x), -1, width)
        return jnp.stack(jnp.split(patches(images, self.window), self.groups, -1), -3).reshape(
            len(x), -1, width
        )

    def kronecker_outputs(self, cotangent: Array, winners: Array | None) -> Array:
        pool = self.geometry.pool if self.geometry else 1
        return super().kronecker_outputs(unpooled(cotangent, winners, pool), None)


Operation = Affine | Product | Convolution
