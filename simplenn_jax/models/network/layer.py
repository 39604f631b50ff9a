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

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, Shape
from simplenn_jax.models.protocol import Linear, Visit, is_watched, just_apply

LAYER_TYPES: dict[str, type["Layer"]] = {}
_BUILT_IN: set[str] = set()


class Weights(NamedTuple):
    kernel: Any
    bias: Any  # None in a layer without one.


@dataclasses.dataclass(frozen=True)
class Layer:
    """Subclass with `kind="name"` and define `apply`; files, solvers and reports then know the layer."""

    kind: ClassVar[str]
    # Whether it has no weights, and scaling an input channel by s > 0 just scales that output channel by s.
    homogeneous: ClassVar[bool] = False

    def __init_subclass__(cls, kind: str | None = None) -> None:
        # A subclass may behave in any way, so it inherits neither its parent's name nor its promises.
        cls.homogeneous = vars(cls).get("homogeneous", False)
        if "kind" not in vars(cls) and not cls.__name__.startswith("_") and cls.__module__ != __name__:
            name = cls.__name__.lower()
            cls.kind = kind or (f"own{name}" if name in _BUILT_IN else name)
            LAYER_TYPES[cls.kind] = cls
            _BUILT_IN.update([cls.kind] if cls.__module__.startswith(f"{__package__}.") else [])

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

    @property
    def is_grouped(self) -> bool:
        """Whether instances affect one another in training, within the groups of `run.group`."""
        return False

    def fitted(self, params: PyTree, x: Any) -> PyTree:
        """Its first weights, where they depend on a sample `x` of its inputs."""
        return params


@dataclasses.dataclass(frozen=True)
class WeightedLayer(Layer, Linear):
    """A layer that is linear in its weights. Define `init` and `product`, and it gets every product.

    With `kronecker_inputs` it also gets Kronecker factors, if its weights are a matrix and at most one bias.
    """

    # Whether `linear` is known to be linear, which it need not be where a subclass overrides a layer's own.
    _is_site: ClassVar[bool] = True

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        definers = [owner for owner in cls.__mro__ if {"linear", "product"} & set(vars(owner))]
        cls._is_site = vars(cls).get("_is_site", len(definers) <= 2)

    def apply(self, params: PyTree, x: Array, run: "Pass") -> Array:
        return run.visit(self, params, x)


@dataclasses.dataclass(frozen=True)
class Identity(Layer):
    """Holds the place of a layer whose work an earlier one took over."""

    kind = "identity"

    def apply(self, params: PyTree, x: Array, run: "Pass") -> Array:
        return x


@dataclasses.dataclass(frozen=True)
class Held(Layer):
    """`layer`, as in prediction, with weights that are state."""

    kind = "held"

    layer: Layer

    def output_shape(self, shape: Shape) -> Shape:
        return self.layer.output_shape(shape)

    def flops(self, shape: Shape) -> int:
        return self.layer.flops(shape)

    def init(self, key: Array, shape: Shape, dtype: Any) -> PyTree:
        return self.layer.init(key, shape, dtype)

    def prepare(self, params: PyTree, shape: Shape) -> PyTree:
        return self.layer.prepare(params, shape)

    def fused(self, following: Sequence[Layer]) -> tuple[Layer, ...]:
        first, *rest = self.layer.fused(following)
        return Held(first), *rest

    def apply(self, params: PyTree, x: Array, run: "Pass") -> Array:
        run.hold(params)
        return self.layer.apply(jax.lax.stop_gradient(params), x, Pass())


def is_built_in(layer: Layer) -> bool:
    """Whether it is one of ours, and so is every layer inside it."""
    inner = [part for part in jax.tree.leaves(list(vars(layer).values())) if isinstance(part, Layer)]
    return type(layer).__module__.startswith(f"{__package__}.") and all(map(is_built_in, inner))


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
    """One forward pass while it is traced. `keys` holds a key per instance in training, else None."""

    def __init__(self, keys: Array | None = None, visit: Visit = just_apply, group: int = 1) -> None:
        self.group = None if keys is None else group
        self.held: list[Array] = []  # The leaves that are no weights.
        self.measured: list[tuple[Array, Array]] = []  # Some of those, each with its value for each instance.
        self._keys, self._visit = keys, visit
        self._draws = 0
        self._counts: collections.Counter[str] = collections.Counter()
        self.scope = ""

    def through(self, layers: Sequence[Layer], prepared: Sequence[PyTree], x: Array) -> Array:
        for layer, weights in zip(fuse(layers), prepared, strict=True):
            self._counts[layer.kind] += 1
            self.scope = f"layer:{layer.kind}{self._counts[layer.kind]}"
            with jax.named_scope(self.scope):
                x = layer.apply(weights, x, self)
        return x

    def watches(self, layer: WeightedLayer, weights: PyTree) -> bool:
        """Whether somebody is to see the layer's linear part, which then cannot be fused with the rest."""
        return is_watched(self._visit, layer, weights)

    def visit(self, layer: WeightedLayer, weights: PyTree, x: Array) -> Array:
        """The linear part of a weighted layer."""
        return (self._visit if layer._is_site else just_apply)(self.scope, layer, weights, x)

    def hold(self, leaves: PyTree) -> None:
        """Marks parameters as state, which no solver moves and no regulariser counts."""
        self.held += jax.tree.leaves(leaves)

    def measure(self, leaves: Sequence[Array], values: Sequence[Array]) -> None:
        """Gives running statistics their value for each instance."""
        self.measured += zip(leaves, values, strict=True)

    def fresh_keys(self) -> Array | None:
        if self._keys is None:
            return None
        self._draws += 1
        return jax.vmap(jax.random.fold_in, (0, None))(self._keys, self._draws)
