"""The convolutional layer."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.errors import check_int, check_switch
from simplenn_jax.kernels.convolution import convolve, prepared_kernel
from simplenn_jax.kernels.relu import relu
from simplenn_jax.kernels.windows import MAX_WINDOW, Geometry, padding_and_phiZ, unpooled, window_counts
from simplenn_jax.models.network.layer import (
    Identity,
    Layer,
    Pass,
    Shape,
    WeightedLayer,
    Weights,
    he_normal,
    image_shape,
)
from simplenn_jax.models.network.layers.activations import Relu
from simplenn_jax.models.network.layers.pooling import MaxPool


def _only_pools(layer: Layer) -> TypeGuard[MaxPool]:
    """Whether it is a max-pool without overlap or padding."""
    return type(layer) is MaxPool and layer.stride in (None, layer.size) and not layer.padding


@dataclasses.dataclass(frozen=True)
class Conv(WeightedLayer, kind="conv"):
    """`channels` filters of size x size, and if `bias` a bias. The kernel is (row, column, in, out).

    With `identity`, the first filters each start by passing one input channel on. The others are random.
    """

    channels: int
    size: int
    stride: int = 1
    padding: int = 0
    bias: bool = dataclasses.field(default=True, kw_only=True)
    identity: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_int("channels", self.channels)
        check_int("size", self.size, most=MAX_WINDOW)
        check_int("stride", self.stride)
        check_int("padding", self.padding, least=0)
        check_switch("bias", self.bias)
        check_switch("identity", self.identity)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.size, self.stride, self.padding, pool=1)

    def output_shape(self, shape: Shape) -> Shape:
        rows, columns = window_counts(*image_shape(shape)[:2], self.size, self.stride, self.padding)
        return rows // self.geometry.pool, columns // self.geometry.pool, self.channels

    def flops(self, shape: Shape) -> int:
        return 2 * math.prod(self.output_shape(shape)) * self.size**2 * shape[-1]

    def init(self, key: Array, shape: Shape, dtype: Any) -> Weights:
        weights = he_normal(key, (self.size, self.size, shape[-1], self.channels), dtype)
        if self.identity:
            passed, centre = min(shape[-1], self.channels), self.size // 2
            # They have the norm of a random filter.
            ones = math.sqrt(2) * jnp.eye(shape[-1], passed, dtype=dtype)
            kernel = weights.kernel.at[..., :passed].set(0).at[centre, centre, :, :passed].set(ones)
            weights = weights._replace(kernel=kernel)
        return weights if self.bias else weights._replace(bias=None)

    def linear(self, weights: Weights, x: Array, winners: Array | None) -> tuple[Array, Array | None]:
        kernel = prepared_kernel(weights[0], self.geometry, x.shape[1:])
        return convolve(kernel, weights[1], x, winners, self.geometry)

    def fused(self, following: Sequence[Layer]) -> tuple[Layer, ...]:
        # Types must match exactly, because a subclass may behave in any way.
        if type(self) is not Conv:
            return (self,)
        # Pooling commutes with the bias and with ReLU, so doing it first leaves them less to do.
        taken: list[Layer] = []
        pool, rectified = 1, False
        for layer in following[:2]:
            if type(layer) is Relu and not rectified:
                rectified = True
            elif _only_pools(layer) and pool == 1:
                pool = layer.size
            else:
                break
            taken.append(Identity())
        return _FusedConv(**vars(self), pool=pool, rectified=rectified), *taken

    def kronecker_inputs(self, x: Array) -> Array:
        phi = padding_and_phiZ(x, self.size, self.stride, self.padding)
        return phi.reshape(len(x), -1, phi.shape[-1])

    def kronecker_outputs(self, cotangent: Array, winners: Array | None) -> Array:
        return super().kronecker_outputs(unpooled(cotangent, winners, self.geometry.pool), None)


@dataclasses.dataclass(frozen=True)
class _FusedConv(Conv):
    """With the pooling and the ReLU that follow it, and a kernel that is transformed once per pass."""

    _is_site = True

    pool: int = 1
    rectified: bool = False

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.size, self.stride, self.padding, self.pool)

    def prepare(self, params: Weights, shape: Shape) -> Weights:
        return jax.tree.map(
            lambda leaf: prepared_kernel(leaf, self.geometry, shape) if leaf.ndim == 4 else leaf, params
        )

    def linear(self, weights: Weights, x: Array, winners: Array | None) -> tuple[Array, Array | None]:
        return convolve(*weights, x, winners, self.geometry)

    def apply(self, params: Weights, x: Array, run: Pass) -> Array:
        if not self.rectified:
            return run.visit(self, params, x)
        if run.watches(self, params):
            return relu(run.visit(self, params, x))
        return convolve(*params, x, None, self.geometry._replace(rectified=True))[0]
