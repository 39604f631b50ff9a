"""The Levenberg-Marquardt rule."""

import jax.numpy as jnp
from jax import Array

# Bounds whose squares and products stay finite and above zero in float32.
_LEAST, _MOST = 1e-15, 1e15
_RESTART = 1e-4


def adapt_damping(damping: Array, ratio: Array, failed: Array, drop: float, boost: float) -> Array:
    """Boost below a ratio of 0.25, and drop from 0.75 up. A failed step boosts at least tenfold."""
    boosted = jnp.where(damping == 0, _RESTART, damping * boost)
    new = jnp.where(ratio >= 0.75, damping * drop, jnp.where(ratio >= 0.25, damping, boosted))
    new = jnp.where(failed, jnp.maximum(damping * jnp.maximum(boost, 10), _RESTART), new)
    return jnp.where((damping == 0) & (new == 0), 0, jnp.clip(new, _LEAST, _MOST))
