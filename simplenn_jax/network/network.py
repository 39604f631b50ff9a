"""A network, its initial weights and its forward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.compiling import fixed_numerics
from simplenn_jax.errors import InputError, check_int
from simplenn_jax.network.layer import Layer, Pass, PyTree, Shape, init_all, prepare_all, shapes_through
from simplenn_jax.network.layers.activations import Softmax


@dataclasses.dataclass(frozen=True)
class Network:
    """Layers applied in order to images of `input_shape` (rows, columns, channels). It holds no weights."""

    input_shape: Shape
    layers: tuple[Layer, ...]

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


def prepare(net: Network, params: PyTree) -> PyTree:
    """The weights in the form that `scores` takes; linear in `params`."""
    with jax.named_scope("prepare_weights"):
        return prepare_all(net.layers, params, net.input_shape)


def scores(net: Network, prepared: PyTree, images: Array, run: Pass) -> Array:
    """The outputs before any final softmax."""
    end = len(net.layers) - isinstance(net.layers[-1], Softmax)
    with jax.named_scope("feedforward"):
        return run.through(net.layers[:end], prepared[:end], images)


@functools.partial(jax.jit, static_argnames=("net", "dtype"))
def init_params(key: Array, net: Network, dtype: Any = None) -> PyTree:
    """Normal kernels of variance 2 / fan-in and zero biases, as a tuple with an entry a layer.

    The dtype is float32, or float64 where JAX has that enabled.
    """
    with fixed_numerics():
        return init_all(net.layers, key, net.input_shape, dtype or jnp.result_type(float))


@functools.lru_cache(maxsize=32)
def param_shapes(net: Network, dtype: Any = jnp.float32) -> PyTree:
    return jax.eval_shape(lambda: init_params(jax.random.key(0), net, dtype))


def check_call(net: Network, params: PyTree, images_shape: Shape) -> None:
    """Refuse weights or images that belong to another network."""
    if tuple(images_shape[1:]) != net.input_shape:
        wanted = ", ".join(map(str, net.input_shape))
        raise InputError(f"the network takes NHWC images of shape (n, {wanted}), not {tuple(images_shape)}")
    wanted, given = ([leaf.shape for leaf in jax.tree.leaves(p)] for p in (param_shapes(net), params))
    if not wanted:
        raise InputError("the network has no weights; add a conv or dense layer")
    if wanted != given:
        raise InputError(f"the network needs weights of shapes {wanted}, not {given}")


@functools.partial(jax.jit, static_argnames="net")
def feedforward(net: Network, params: PyTree, images: Array) -> Array:
    """The outputs (n, classes) for NHWC images, in the dtype of `params`. Dropout is off."""
    check_call(net, params, images.shape)
    dtype = jax.tree.leaves(params)[0].dtype
    if len(images) == 0:
        return jnp.zeros((0, net.outputs), dtype)
    with fixed_numerics():
        return Pass().through(net.layers, prepare(net, params), images.astype(dtype))
