"""Pooling layers."""

import dataclasses
import math

from jax import Array

from simplenn_jax.base.errors import check_int
from simplenn_jax.kernels.pooling import padded_maxpooling
from simplenn_jax.kernels.windows import MAX_WINDOW, pool_candidates, window_counts
from simplenn_jax.models.network.layer import Layer, Pass, PyTree, Shape, image_shape


@dataclasses.dataclass(frozen=True)
class _Pool(Layer):
    size: int
    stride: int | None = None

    def __post_init__(self) -> None:
        check_int("size", self.size, most=MAX_WINDOW)
        if self.stride is not None:
            check_int("stride", self.stride)

    def output_shape(self, shape: Shape) -> Shape:
        rows, columns, channels = image_shape(shape)
        return *window_counts(rows, columns, self.size, self.stride or self.size), channels

    def flops(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * self.size**2


@dataclasses.dataclass(frozen=True)
class MaxPool(_Pool, kind="maxpool"):
    """The maximum of each size x size window. A `stride` below `size` makes windows overlap."""

    homogeneous = True

    padding: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("padding", self.padding, least=0, most=self.size // 2)

    def output_shape(self, shape: Shape) -> Shape:
        rows, columns, channels = image_shape(shape)
        return super().output_shape((rows + 2 * self.padding, columns + 2 * self.padding, channels))

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return padded_maxpooling(x, self.size, self.stride or self.size, self.padding)


@dataclasses.dataclass(frozen=True)
class AvgPool(_Pool, kind="avgpool"):
    """The mean of each size x size window. A `stride` below `size` makes windows overlap."""

    homogeneous = True

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        entries = pool_candidates(x, self.size, self.stride or self.size)
        return sum(entries[1:], entries[0]) / len(entries)


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(Layer, kind="globalavgpool"):
    """The mean of each channel over the whole image."""

    homogeneous = True

    def output_shape(self, shape: Shape) -> Shape:
        return image_shape(shape)[2:]

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return x.mean((1, 2))
