"""Nonlinearities without weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.kernels.gelu import exact_gelu
from simplenn_jax.kernels.relu import relu
from simplenn_jax.models.network.layer import Layer, Pass, PyTree


@dataclasses.dataclass(frozen=True)
class Relu(Layer, kind="relu"):
    """max(x, 0), with slope 0 at 0."""

    homogeneous = True

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return relu(x)


@dataclasses.dataclass(frozen=True)
class Gelu(Layer, kind="gelu"):
    """x times the normal distribution function of x, in the approximation with tanh, as in `jax.nn.gelu`."""

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return jax.nn.gelu(x)


@dataclasses.dataclass(frozen=True)
class ExactGelu(Layer, kind="exactgelu"):
    """x times the normal distribution function of x, as PyTorch's networks have it."""

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return exact_gelu(x)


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
