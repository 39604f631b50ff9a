"""What a layer is, and how a sequence of them runs.

A layer is a frozen dataclass that describes a function; its weights travel apart from it. Shapes
leave out the batch axis: (rows, columns, channels) for images and (features,) after a dense layer.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.errors import InputError

Shape = tuple[int, ...]
PyTree = Any

LAYER_TYPES: dict[str, type["Layer"]] = {}


class Weights(NamedTuple):
    kernel: Array
    bias: Array


@dataclasses.dataclass(frozen=True)
class Layer:
    """Subclass with `kind="name"` and define `apply`; files, solvers and reports then know the layer."""

    kind: ClassVar[str]
    # Whether it has no weights, and scaling an input channel by s > 0 just scales that output channel by s.
    homogeneous: ClassVar[bool] = False

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            LAYER_TYPES[kind] = cls

    def apply(self, params: PyTree, x: Array, run: "Pass") -> Array:
        """The output for a batch. Instances must not affect one another."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        """Raises InputError where the layer cannot take this input."""
        return shape

    def flops(self, shape: Shape) -> int:
        """Floating-point operations for one instance, by the textbook algorithm."""
        return math.prod(shape)

    def init(self, key: Array, shape: Shape, dtype: Any) -> PyTree:
        return ()

    def prepare(self, params: PyTree, shape: Shape) -> PyTree:
        """A linear map to the weights that `apply` takes, run once a pass over the data."""
        return params

    def fused(self, following: Sequence["Layer"]) -> tuple["Layer", ...]:
        """Faster layers that stand, one for one, for this layer and the next few."""
        return (self,)

    @property
    def is_random(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class WeightedLayer(Layer):
    """A layer that is linear in its `Weights`. Curvature is collected at each one."""

    def linear(self, weights: Weights, x: Array, winners: Array | None) -> tuple[Array, Array | None]:
        """The output, and the winners of any fused pooling. Given `winners`, it uses those."""
        raise NotImplementedError

    def kronecker_inputs(self, x: Array) -> Array | None:
        """The rows (n, positions, fan-in) that the kernel multiplies; None if it is no matrix."""
        return None

    def kronecker_outputs(self, cotangent: Array, winners: Array | None) -> Array:
        """The derivative by those products, (n, positions, fan-out)."""
        return cotangent.reshape(len(cotangent), -1, cotangent.shape[-1])

    def apply(self, params: Weights, x: Array, run: "Pass") -> Array:
        return run.visit(self, params, x)


@dataclasses.dataclass(frozen=True)
class Identity(Layer):
    """Holds the place of a layer whose work an earlier one took over."""

    kind = "identity"

    def apply(self, params: PyTree, x: Array, run: "Pass") -> Array:
        return x


def he_normal(key: Array, shape: Shape, dtype: Any) -> Weights:
    kernel = jax.random.normal(key, shape, dtype) * math.sqrt(2 / math.prod(shape[:-1]))
    return Weights(kernel, jnp.zeros(shape[-1], dtype))


def image_shape(shape: Shape) -> tuple[int, int, int]:
    if len(shape) != 3:
        raise InputError(f"it needs images, but gets {shape[0]} flat features; move it earlier")
    return shape[0], shape[1], shape[2]


def shapes_through(layers: Sequence[Layer], shape: Shape) -> list[Shape]:
    """The input of each layer, then the output of the last."""
    shapes = [shape]
    for number, layer in enumerate(layers, 1):
        if not isinstance(layer, Layer):
            raise InputError(f"layer {number} is {layer!r}; give a layer such as Relu() or Dense(10)")
        try:
            shapes.append(layer.output_shape(shapes[-1]))
        except InputError as error:
            raise InputError(f"layer {number} ({layer.kind}): {error}") from None
    return shapes


def with_shapes(layers: Sequence[Layer], shape: Shape) -> Iterator[tuple[Layer, Shape]]:
    return zip(layers, shapes_through(layers, shape), strict=False)


def fuse(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    result: list[Layer] = []
    while len(result) < len(layers):
        result += layers[len(result)].fused(layers[len(result) + 1 :])
    return tuple(result)


def init_all(layers: Sequence[Layer], key: Array, shape: Shape, dtype: Any) -> tuple[PyTree, ...]:
    pairs = enumerate(with_shapes(layers, shape))
    return tuple(layer.init(jax.random.fold_in(key, i), inner, dtype) for i, (layer, inner) in pairs)


def prepare_all(layers: Sequence[Layer], params: Sequence[PyTree], shape: Shape) -> tuple[PyTree, ...]:
    pairs = zip(with_shapes(fuse(layers), shape), params, strict=True)
    return tuple(layer.prepare(weights, inner) for (layer, inner), weights in pairs)


class Pass:
    """One forward pass while it is traced. `keys` holds a key an instance in training, else None."""

    def __init__(self, keys: Array | None = None) -> None:
        self._keys = keys
        self._draws = 0
        self._seen: collections.Counter[str] = collections.Counter()
        self.scope = ""

    def through(self, layers: Sequence[Layer], prepared: Sequence[PyTree], x: Array) -> Array:
        for layer, weights in zip(fuse(layers), prepared, strict=True):
            self._seen[layer.kind] += 1
            self.scope = f"layer:{layer.kind}{self._seen[layer.kind]}"
            with jax.named_scope(self.scope):
                x = layer.apply(weights, x, self)
        return x

    def visit(self, layer: WeightedLayer, weights: Weights, x: Array) -> Array:
        """Called at each weighted layer, in the order of the parameters' leaves."""
        return layer.linear(weights, x, None)[0]

    def fresh_keys(self) -> Array | None:
        if self._keys is None:
            return None
        self._draws += 1
        return jax.vmap(jax.random.fold_in, (0, None))(self._keys, self._draws)
