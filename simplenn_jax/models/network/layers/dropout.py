"""Dropout."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.errors import check_real
from simplenn_jax.models.network.layer import Layer, Pass, PyTree


@dataclasses.dataclass(frozen=True)
class Dropout(Layer, kind="dropout"):
    """In training, zeroes each value with probability `rate` and scales the rest by 1 / (1 - rate)."""

    homogeneous = True

    rate: float = 0.5

    def __post_init__(self) -> None:
        check_real("rate", self.rate, "[0, 1)")

    @property
    def is_random(self) -> bool:
        return True

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        keys = run.fresh_keys()
        if keys is None:
            return x
        draws = jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:], jnp.float32))(keys)
        return jnp.where(draws >= self.rate, x / (1 - self.rate), 0)
