"""Nonlinearities without weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.network.layer import Layer, Pass, PyTree


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# The slope by arithmetic: XLA compiles the select of `jax.nn.relu` to a branch on CPU.
_relu.defjvps(lambda tangent, y, x: tangent * jnp.ceil(jnp.minimum(y, 1)))


@dataclasses.dataclass(frozen=True)
class Relu(Layer, kind="relu"):
    """max(x, 0), with slope 0 at 0."""

    homogeneous = True

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return _relu(x)


@dataclasses.dataclass(frozen=True)
class Sigmoid(Layer, kind="sigmoid"):
    """1 / (1 + exp(-x))."""

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return jax.nn.sigmoid(x)


@dataclasses.dataclass(frozen=True)
class Tanh(Layer, kind="tanh"):
    """The hyperbolic tangent."""

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return jnp.tanh(x)


@dataclasses.dataclass(frozen=True)
class Softmax(Layer, kind="softmax"):
    """As the last layer, makes `feedforward` return probabilities. Losses take the scores before it."""

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return jax.nn.softmax(x)
