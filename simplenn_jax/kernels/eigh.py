"""A symmetric eigendecomposition that is safe on several CPU devices."""

import jax
import jax.custom_batching
import jax.numpy as jnp
from jax import Array


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Of one matrix; use `vmap` for many.

    On CPU, jaxlib spreads a batch over XLA's threads and waits for them. That never ends when other
    devices hold those threads in an all-reduce, so there the matrices go one at a time.
    """

    def one(matrix: Array) -> tuple[Array, Array]:
        values, vectors = jnp.linalg.eigh(matrix)
        return values, vectors

    return (jax.custom_batching.sequential_vmap(one) if jax.default_backend() == "cpu" else one)(matrix)
