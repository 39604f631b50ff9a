"""A network, its initial weights and its forward pass."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.backend import fixed_numerics
from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.instances import is_array, shapes_text
from simplenn_jax.base.trees import by_path, count, dtype_of, paths_among, with_sources
from simplenn_jax.models.constants import constants_of
from simplenn_jax.models.network.balance import balanced
from simplenn_jax.models.network.layer import (
    Layer,
    Pass,
    PyTree,
    Shape,
    init_all,
    is_built_in,
    prepare_all,
    shapes_through,
)
from simplenn_jax.models.network.layers.activations import Softmax
from simplenn_jax.models.protocol import Predictor, Visit, fitting_chunk, just_apply


@dataclasses.dataclass(frozen=True)
class Network(Predictor):
    """Layers applied in order to images of `input_shape` (rows, columns, channels). It holds no weights."""

    input_shape: Shape
    layers: tuple[Layer, ...]
    _group: int = dataclasses.field(default=32, kw_only=True, repr=False)  # `Objective` sets it.

    def __post_init__(self) -> None:
        if not isinstance(self.input_shape, tuple | list) or len(self.input_shape) != 3:
            raise InputError(f"the input shape must be (rows, columns, channels), not {self.input_shape!r}")
        for size in self.input_shape:
            check_int("each size of the input", size)
        object.__setattr__(self, "input_shape", tuple(map(int, self.input_shape)))
        object.__setattr__(self, "layers", tuple(self.layers))
        output = self.shapes[-1]
        if len(output) != 1:
            raise InputError(f"the network ends in images of shape {output}; end it with a dense layer")
        for number, layer in enumerate(self.layers[:-1], 1):
            if isinstance(layer, Softmax):
                raise InputError(f"layer {number} (softmax): it can only be the last layer")

    @property
    def shapes(self) -> list[Shape]:
        """The input's shape, then each layer's output's."""
        return shapes_through(self.layers, self.input_shape)

    @property
    def outputs(self) -> int:
        return self.shapes[-1][0]

    def __call__(self, params: PyTree, images: Array) -> Array:
        return feedforward(self, params, images)

    def with_own_paths(self, params: PyTree) -> PyTree:
        """The same leaves in the tree that `init_params` gives, where they came in plain tuples or lists."""
        return jax.tree.structure(param_shapes(self)).unflatten(jax.tree.leaves(params))

    def prepare(self, params: PyTree) -> PyTree:
        with jax.named_scope("prepare_weights"):
            return type(params)(prepare_all(self.layers, params, self.input_shape))

    def scores(
        self, prepared: PyTree, x: Array, keys: Array | None = None, visit: Visit = just_apply
    ) -> Array:
        return self._through(prepared, x, Pass(keys, visit, self._group))

    def _through(self, prepared: PyTree, x: Array, run: Pass) -> Array:
        end = len(self.layers) - isinstance(self.layers[-1], Softmax)
        with jax.named_scope("feedforward"):
            return run.through(self.layers[:end], prepared[:end], x)

    def statistics(self, prepared: PyTree, x: Array, keys: Array | None) -> dict[str, Array]:
        def measure(prepared: PyTree) -> list[tuple[Array, Array]]:
            self._through(prepared, x, run := Pass(keys, group=self._group))
            return run.measured

        pairs, sources = with_sources(measure, prepared)
        return {path: value for (path, _), (_, value) in zip(sources, pairs, strict=True) if path}

    def held(self, prepared: PyTree, x: Any) -> Collection[str]:
        def marked(prepared: PyTree, x: Array) -> list[Array]:
            self._through(prepared, x, run := Pass(group=self._group))
            return run.held

        traced = jax.make_jaxpr(marked)(prepared, x)
        paths = set(paths_among(traced.jaxpr.outvars, traced, prepared))
        if not all(map(is_built_in, self.layers)):  # Ours mark all that they hold.
            paths.update(constants_of(self.scores, prepared, x))
        return [path for path in by_path(prepared) if path in paths]

    @property
    def group(self) -> int:
        return self._group if any(layer.is_grouped for layer in self.layers) else 1

    def in_groups(self, size: int) -> Predictor:
        return self if self.group in (1, size) else dataclasses.replace(self, _group=size)

    def output_shape(self, params: PyTree, x: Any) -> Shape:
        if not is_array(x) or tuple(x.shape[1:]) != self.input_shape:
            wanted = ", ".join(map(str, self.input_shape))
            raise InputError(f"the network takes NHWC images of shape (n, {wanted}), not {shapes_text(x)}")
        wanted, given = ([leaf.shape for leaf in jax.tree.leaves(p)] for p in (param_shapes(self), params))
        if not wanted:
            raise InputError("the network has no weights; add a conv or dense layer")
        if wanted != given:
            raise InputError(f"the network needs weights of shapes {wanted}, not {given}")
        return self.shapes[-1]

    def input_dtype(self, given: Any, weights: Any) -> Any:
        return weights

    @property
    def is_random(self) -> bool:
        return self.group > 1 or any(layer.is_random for layer in self.layers)

    def chunk_size(self, cpu: bool) -> int:
        return fitting_chunk(sum(map(math.prod, self.shapes)), count(param_shapes(self)), cpu)

    def balanced(self, params: PyTree, *others: PyTree) -> Sequence[PyTree]:
        return balanced(self.layers, params, *others)


@functools.lru_cache(maxsize=32)
def _drawing(net: Network, dtype: Any) -> Callable[[Array], PyTree]:
    return lambda key: init_all(net.layers, key, net.input_shape, dtype)


def init_params(key: Array, net: Network, dtype: Any = None, *, images: Any = None) -> PyTree:
    """Normal kernels of variance 2 / fan-in and zero biases, as a tuple with an entry per layer.

    The dtype is float32, or float64 where JAX has that enabled. A `Whiten` layer is fitted to `images`,
    which are some training images as the network will see them.
    """
    params = list(call(_drawing(net, dtype or jnp.result_type(float)), key, once=True))
    for place, layer in enumerate(net.layers if images is not None else ()):
        if type(layer).fitted is not Layer.fitted:
            net.output_shape(params, images)
            before, x = net.layers[:place], np.asarray(images, dtype_of(params))
            params[place] = layer.fitted(
                params[place], np.asarray(_output(before, params[:place], x) if place else x)
            )
    return tuple(params)


@functools.partial(jax.jit, static_argnames="layers")
def _output(layers: tuple[Layer, ...], params: PyTree, x: Array) -> Array:
    with fixed_numerics():
        return Pass().through(layers, prepare_all(layers, params, x.shape[1:]), x)


@functools.lru_cache(maxsize=32)
def param_shapes(net: Network, dtype: Any = jnp.float32) -> PyTree:
    return jax.eval_shape(lambda: init_params(jax.random.key(0), net, dtype))


@functools.partial(jax.jit, static_argnames="net")
def feedforward(net: Network, params: PyTree, images: Array) -> Array:
    """The outputs (n, classes) for NHWC images, in the dtype of `params`. Dropout is off."""
    shape, dtype = net.output_shape(params, images), dtype_of(params)
    if len(images) == 0:
        return jnp.zeros((0, *shape), dtype)
    with fixed_numerics():
        return Pass().through(net.layers, net.prepare(params), images.astype(dtype))
