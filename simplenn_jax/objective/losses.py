"""Losses of one instance's outputs z and target y, and their Hessians B by z."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.instances import Packing
from simplenn_jax.kernels.eigh import eigh

LossFunction = Callable[[Any, Any], Array]


def _target(z: Array, y: Array | None, smoothing: float) -> Array:
    if y is None:
        return jnp.zeros_like(z)
    if jnp.issubdtype(y.dtype, jnp.integer):
        classes = z.size // y.size
        smoothed = (1 - smoothing) * jax.nn.one_hot(y, classes, dtype=z.dtype) + smoothing / classes
        return (jnp.where(y[..., None] < 0, 0, smoothed) if y.ndim else smoothed).reshape(z.shape)
    return y.astype(z.dtype).reshape(z.shape)


class Loss:
    """A convex function. Under a named loss, a class index stands for its one-hot vector."""

    is_squares = False  # Whether it is half the squared norm of some residuals, whose Jacobian is R'.

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        raise NotImplementedError

    def hessian_root(self, z: Array, y: Array, signs: Array) -> Array:
        """R signs, for a matrix R with R R' = B."""
        values, vectors = eigh(jax.hessian(self.value)(z, y).reshape(z.size, z.size))
        return (vectors @ (jnp.sqrt(jnp.maximum(values, 0)) * signs.ravel())).reshape(z.shape)

    def hessian_sample(self, z: Array, y: Array, key: Array) -> Array:
        """A random vector u with E[u u'] = B."""
        return self.hessian_root(z, y, jax.random.rademacher(key, z.shape, jnp.int32).astype(z.dtype))


class SquaredError(Loss):
    """||z - y||^2."""

    is_squares = True

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        return jnp.sum((z - _target(z, y, smoothing)) ** 2)

    def hessian_root(self, z: Array, y: Array, signs: Array) -> Array:
        return 2**0.5 * signs


class CrossEntropy(Loss):
    """-sum(y * log softmax(z)), with a softmax along the last axis. A negative label adds nothing."""

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        target = _target(z, y, smoothing)
        # An output of -inf masks its class, which then costs nothing unless the target asks for it.
        return -jnp.sum(target * jnp.where(target == 0, 0, jax.nn.log_softmax(z)))

    def hessian_root(self, z: Array, y: Array, signs: Array) -> Array:
        """Each softmax has B = sum(y) (diag(p) - p p')."""
        p = jax.nn.softmax(z)
        u = jnp.sqrt(p) * signs
        return jnp.sqrt(_target(z, y, 0.0).sum(-1, keepdims=True)) * (u - p * u.sum(-1, keepdims=True))


class Logistic(Loss):
    """The cross-entropy of each output's own sigmoid. A target of 1 says yes, and one of -1 no."""

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        chance = (1 + (1 - smoothing) * _target(z, y, 0.0)) / 2
        return -jnp.sum(chance * jax.nn.log_sigmoid(z) + (1 - chance) * jax.nn.log_sigmoid(-z))

    def hessian_root(self, z: Array, y: Array, signs: Array) -> Array:
        return jnp.sqrt(jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)) * signs


class OwnLoss(Loss):
    def __init__(self, function: LossFunction, packing: Packing | None = None) -> None:
        self._function = function
        self._packing = packing

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        return self._function(self._packing.unpacked(z) if self._packing else z, y)


class ByLeaf(Loss):
    """The sum of a named loss over the arrays of a pytree of outputs. The targets are a pytree like it."""

    def __init__(self, loss: Loss, packing: Packing) -> None:
        self._loss = loss
        self._packing = packing
        self.is_squares = loss.is_squares

    def _pairs(self, z: Array, y: Any) -> list[tuple[Array, Any]]:
        parts = self._packing.parts(z)
        return list(zip(parts, [None] * len(parts) if y is None else jax.tree.leaves(y), strict=True))

    def value(self, z: Array, y: Any, smoothing: float = 0.0) -> Array:
        return jnp.stack([self._loss.value(*pair, smoothing) for pair in self._pairs(z, y)]).sum()

    def hessian_root(self, z: Array, y: Any, signs: Array) -> Array:
        triples = zip(self._pairs(z, y), self._packing.parts(signs), strict=True)
        return jnp.concatenate([self._loss.hessian_root(*pair, part).ravel() for pair, part in triples])


LOSSES = {"mse": SquaredError(), "cross-entropy": CrossEntropy(), "logistic": Logistic()}


def hessian_product(loss: LossFunction, z: Array, y: Array, v: Array) -> Array:
    """B v."""
    return jax.jvp(lambda z: jax.grad(loss)(z, y), (z,), (v,))[1]
