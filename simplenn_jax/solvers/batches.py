"""fast-newton's batches: each epoch is cut into blocks, and later batches take more and more of them."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.objective.values import value_and_gradient
from simplenn_jax.solvers.sampling import drawn

_GROWTH_EPOCH, _GROWTH_BLOCKS, _DOUBLING_EPOCHS = 15, 30, 4


def blocks_in_batch(epoch: Array, block: Array, blocks: int) -> Array:
    """1 for 15 epochs, and then twice as many every 4, up to all. An epoch's batches have nearly one size."""
    doublings = jnp.clip((epoch.astype(jnp.float32) - _GROWTH_EPOCH) / _DOUBLING_EPOCHS, 0, 30)
    wanted, left = jnp.minimum((2**doublings + 1e-3).astype(jnp.int32), blocks), blocks - block
    return left // jnp.maximum(left // wanted, 1)


def first_whole_epoch(blocks: int) -> int:
    """The epoch by which the batch has grown to all the data."""
    return max(_GROWTH_EPOCH + _DOUBLING_EPOCHS * (blocks - 1).bit_length(), _GROWTH_BLOCKS // blocks)


class Epoch(NamedTuple):
    """Block b holds every `blocks`-th place of the permutation from b on, so sizes differ by 1 at most."""

    data: Examples
    key: Array
    number: Array
    blocks: int

    def block(self, number: Array, group: int, most: int = 2**31) -> Examples:
        """A block, or its first `most` instances. Their order is random, so they form groups as they are."""
        size = min(-(-self.data.total // self.blocks), most)
        places = number + self.blocks * lax.iota(jnp.int32, size)
        return drawn(self.data, self.key, self.number, places, group)

    def gradient(
        self, objective: Objective, params: PyTree, first: Array, count: Array | int, noise: Array
    ) -> tuple[Array, PyTree, Array]:
        """f and its gradient over `count` blocks, and their number of instances."""

        def one(number: Array) -> tuple[tuple[Array, PyTree], Array]:
            rows = self.block(number, model_of(objective).group)
            return value_and_gradient(objective, params, rows, noise), rows.count

        def add(number: Array, sums: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            found, size = one(number)
            return optax.tree.add_scale(sums[0], size.astype(dtype), found), sums[1] + size

        if isinstance(count, int) and count == 1:  # This saves three passes over the weights.
            found, size = one(first)
            return *found, size
        dtype = dtype_of(params)
        zeros = (jnp.zeros((), dtype), optax.tree.zeros_like(params)), jnp.int32(0)
        sums, size = lax.fori_loop(first, first + count, add, zeros)
        return *optax.tree.scale(1 / size.astype(dtype), sums), size
