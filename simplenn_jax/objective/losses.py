"""Losses of one instance's outputs z and target y, and their Hessians B by z."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.kernels.eigh import eigh

Loss = Callable[[Array, Array], Array]


def _target(z: Array, y: Array, smoothing: float) -> Array:
    if jnp.issubdtype(y.dtype, jnp.integer):
        return (1 - smoothing) * jax.nn.one_hot(y, z.size, dtype=z.dtype).reshape(
            z.shape
        ) + smoothing / z.size
    return y.astype(z.dtype).reshape(z.shape)


def mse(z: Array, y: Array, smoothing: float = 0.0) -> Array:
    """||z - y||^2, where a class index stands for its one-hot vector."""
    return jnp.sum((z - _target(z, y, smoothing)) ** 2)


def cross_entropy(z: Array, y: Array, smoothing: float = 0.0) -> Array:
    """-sum(y * log softmax(z)), where a class index stands for its one-hot vector."""
    target = _target(z, y, smoothing)
    # An output of -inf masks its class, which then costs nothing unless the target asks for it.
    return -jnp.sum(target * jnp.where(target == 0, 0, jax.nn.log_softmax(z)))


LOSSES = {"mse": mse, "cross-entropy": cross_entropy}


def hessian_product(loss: Loss, z: Array, y: Array, v: Array) -> Array:
    """B v."""
    return jax.jvp(lambda z: jax.grad(loss)(z, y), (z,), (v,))[1]


def hessian_sample(loss: Loss, z: Array, y: Array, key: Array) -> Array:
    """A random vector u with E[u u'] = B."""
    return hessian_root(loss, z, y, jax.random.rademacher(key, z.shape, jnp.int32).astype(z.dtype))


def hessian_root(loss: Loss, z: Array, y: Array, signs: Array) -> Array:
    """R signs, for a matrix R with R R' = B."""
    if loss is mse:
        return 2**0.5 * signs
    if loss is cross_entropy and z.ndim == 1:
        p = jax.nn.softmax(z)
        u = jnp.sqrt(p) * signs
        return u - p * u.sum()
    values, vectors = eigh(jax.hessian(loss)(z, y).reshape(z.size, z.size))
    return (vectors @ (jnp.sqrt(jnp.maximum(values, 0)) * signs.ravel())).reshape(z.shape)
