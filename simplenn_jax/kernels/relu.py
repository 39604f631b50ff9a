"""ReLU, with a slope that vectorises."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# The slope by arithmetic: XLA compiles the select of `jax.nn.relu` to a branch on CPU.
relu.defjvps(lambda tangent, y, x: tangent * jnp.ceil(jnp.minimum(y, 1)))
