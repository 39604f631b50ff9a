"""Losses of one instance's outputs z and target y, and their Hessians B by z."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.kernels.eigh import eigh

LossFunction = Callable[[Array, Array], Array]


def _target(z: Array, y: Array, smoothing: float) -> Array:
    if jnp.issubdtype(y.dtype, jnp.integer):
        return (1 - smoothing) * jax.nn.one_hot(y, z.size, dtype=z.dtype).reshape(
            z.shape
        ) + smoothing / z.size
    return y.astype(z.dtype).reshape(z.shape)


class Loss:
    """A convex function. Under a named loss, a class index stands for its one-hot vector."""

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

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        return jnp.sum((z - _target(z, y, smoothing)) ** 2)

    def hessian_root(self, z: Array, y: Array, signs: Array) -> Array:
        return 2**0.5 * signs


class CrossEntropy(Loss):
    """-sum(y * log softmax(z)), with a softmax along the last axis."""

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        target = _target(z, y, smoothing)
        # An output of -inf masks its class, which then costs nothing unless the target asks for it.
        return -jnp.sum(target * jnp.where(target == 0, 0, jax.nn.log_softmax(z)))

    def hessian_root(self, z: Array, y: Array, signs: Array) -> Array:
        """Each softmax has B = sum(y) (diag(p) - p p')."""
        p = jax.nn.softmax(z)
        u = jnp.sqrt(p) * signs
        return jnp.sqrt(_target(z, y, 0.0).sum(-1, keepdims=True)) * (u - p * u.sum(-1, keepdims=True))


class OwnLoss(Loss):
    def __init__(self, function: LossFunction) -> None:
        self._function = function

    def value(self, z: Array, y: Array, smoothing: float = 0.0) -> Array:
        return self._function(z, y)


LOSSES = {"mse": SquaredError(), "cross-entropy": CrossEntropy()}


def hessian_product(loss: LossFunction, z: Array, y: Array, v: Array) -> Array:
    """B v."""
    return jax.jvp(lambda z: jax.grad(loss)(z, y), (z,), (v,))[1]
