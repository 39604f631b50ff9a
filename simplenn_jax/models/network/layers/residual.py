"""The residual block."""

import dataclasses
import math
from typing import Any

import jax
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.models.network.layer import (
    Layer,
    Pass,
    PyTree,
    Shape,
    init_all,
    prepare_all,
    shapes_through,
    with_shapes,
)
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense


@dataclasses.dataclass(frozen=True)
class Residual(Layer, kind="residual"):
    """layers(x) + shortcut(x).

    Without a `shortcut`, where `layers` change the shape, x goes through a 1x1 convolution or a dense layer.
    """

    layers: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, tuple | list) or not self.layers:
            raise InputError(f"layers must be a list of one or more layers, not {self.layers!r}")
        object.__setattr__(self, "layers", tuple(self.layers))
        object.__setattr__(self, "shortcut", tuple(self.shortcut))

    def branches(self, shape: Shape) -> tuple[tuple[Layer, ...], tuple[Layer, ...]]:
        output = shapes_through(self.layers, shape)[-1]
        if self.shortcut:
            if (other := shapes_through(self.shortcut, shape)[-1]) != output:
                raise InputError(f"its layers give {output}, but its shortcut {other}")
            return self.layers, self.shortcut
        if output == shape:
            return self.layers, ()
        if len(output) == 1:
            return self.layers, (Dense(output[0]),)
        for stride in range(1, max(shape[:2]) + 1):
            shortcut = Conv(output[-1], 1, stride)
            if shortcut.output_shape(shape) == output:
                return self.layers, (shortcut,)
        raise InputError(f"its layers turn {shape} into {output}, which no 1x1 shortcut gives; add padding")

    @property
    def is_random(self) -> bool:
        return any(layer.is_random for layer in (*self.layers, *self.shortcut))

    @property
    def is_grouped(self) -> bool:
        return any(layer.is_grouped for layer in (*self.layers, *self.shortcut))

    def output_shape(self, shape: Shape) -> Shape:
        return shapes_through(self.branches(shape)[1], shape)[-1]

    def flops(self, shape: Shape) -> int:
        parts = [pair for branch in self.branches(shape) for pair in with_shapes(branch, shape)]
        return sum(layer.flops(inner) for layer, inner in parts) + math.prod(self.output_shape(shape))

    def init(self, key: Array, shape: Shape, dtype: Any) -> PyTree:
        pairs = zip(self.branches(shape), jax.random.split(key), strict=True)
        return tuple(init_all(branch, part, shape, dtype) for branch, part in pairs)

    def prepare(self, params: PyTree, shape: Shape) -> PyTree:
        pairs = zip(self.branches(shape), params, strict=True)
        return tuple(prepare_all(branch, weights, shape) for branch, weights in pairs)

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        body, shortcut = self.branches(x.shape[1:])
        return run.through(body, params[0], x) + run.through(shortcut, params[1], x)
